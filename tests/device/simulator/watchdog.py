"""NCCL's watchdog, and the flight recorder that it feeds."""

import functools
import json
import os
import pickle
import time

from . import rules, timeline

_IS_TIMED = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
_GRACE = 4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15000)) / 1000
_PERIOD = 0.1  # kWatchdogThreadSleepMillis
_watchdogs = []


@functools.cache
def _records():
    """The recorder reads its size when it is first used (FlightRecorder.hpp)."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return int(size) > 0 if size else os.environ.get("SIMULATOR_RECORDER") != "opt-in"


class Watchdog:
    """ProcessGroupNCCL::Watchdog::runLoop, of one group."""

    def __init__(self, name, ranks, timeout):
        self.name, self.ranks, self.description = name, ranks, "undefined"
        self.pending, self.status = [], {"enqueued": -1, "started": -1, "completed": -1}
        self._timeout, self._next_look, self._abort_at = timeout, 0.0, None
        _watchdogs.append(self)
        timeline.chores.append(self._look)

    def enqueue(self, number, operation):
        """ProcessGroupNCCL::workEnqueue. `number` counts collectives, or sends and receives."""
        with timeline.lock:
            self.status["enqueued"] = number
            self.pending.append((number, operation))

    def _look(self, now):
        if self._abort_at and now >= self._abort_at:
            os.abort()  # the watchdog's exception ends in std::terminate
        if self._abort_at or now < self._next_look:
            return
        self._next_look = now + _PERIOD
        for number, operation in self.pending:
            # WorkNCCL::checkTimeout counts from the launch, and not from the start on the device.
            if operation.end > now > operation.launched + self._timeout:
                message = f"Watchdog caught collective operation timeout: SeqNum={number}\n"
                os.write(2, message.encode())
                self._abort_at = now + _GRACE  # it sleeps, so that all ranks can dump
                return
            if _IS_TIMED and operation.start <= now:  # WorkNCCL::startedGPUExecutionInternal
                self.status["started"] = max(self.status["started"], number)
            if operation.end <= now:
                self.status["completed"] = number
        self.pending = [work for work in self.pending if work[1].end > now]


def _trace(with_entries, form):
    """FlightRecorder::dump. It knows of a group from that group's first operation."""
    trace = {"version": "2.10", "comm_lib_version": "2.29.7", "pg_config": {}, "pg_status": {}}
    entries = []
    for index, each in enumerate(_watchdogs):
        if _records() and each.status["enqueued"] >= 0:
            config = {"name": each.name, "desc": each.description, "ranks": str(each.ranks)}
            status = {f"last_{key}_collective": form(n) for key, n in each.status.items()}
            trace["pg_config"][each.name], trace["pg_status"][str(index)] = config, status
            entries += [
                {"pg_id": index, "collective_seq_id": number, "retired": False}
                for number, operation in each.pending
                if operation.end > time.monotonic()
            ]
    if with_entries is not False:
        rules.violate("a dump of the recorder's entries")  # update_state queries CUDA events
        trace["entries"] = entries
    return trace


def dump(includeCollectives=None, includeStackTraces=None, onlyActive=None):
    return pickle.dumps(_trace(includeCollectives, int))


def dump_json(includeCollectives=None, onlyActive=None):
    return json.dumps(_trace(includeCollectives, str)).encode()
