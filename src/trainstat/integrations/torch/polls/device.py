"""Follows a GPU through the training thread's phases, with a CUDA event at each change."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from trainstat import catalog
from trainstat.fold.events import DeviceLost, Event, Got, Left, Reached
from trainstat.integrations.torch.patching.dynamo import never_compiled
from trainstat.integrations.torch.patching.probes import monitors, record
from trainstat.model.phases import DATA
from trainstat.model.values import Labelled
from trainstat.runtime import clock, process
from trainstat.store.store import RANK
from trainstat.tracking import cuda_events
from trainstat.tracking.threads import Thread

_ABSENT_SECONDS = 1.5  # since the training thread last asked, before another thread does
_MAX_MARKS = 1024  # that are not yet read
# The device's clock is taken to be this slow, which no crystal is. So its times can only drift
# backwards, and the host's clock sets them right whenever the device has caught up.
_SECONDS_PER_MS = 0.9998 / 1000


class Follower:
    def __init__(self) -> None:
        self.stream: Any = None  # the one that the latest backward pass or replay began on
        self._thread: Thread | None = None
        self._marks: deque[tuple[Any, float]] = deque()  # an event, and when the host recorded it
        self._passed: Any = None  # the latest event that the device has passed
        self._time = self._asked = 0.0  # when it did, and when it was last asked
        self._reading = threading.Lock()
        self._is_lost = False

    def follow(self, thread: Thread, device: Any) -> None:
        """Called on the training thread, which has put work on `device`."""
        if self._is_lost:
            return
        stream, old = torch.cuda.current_stream(device), self.stream
        if old is None or stream.device != old.device or thread is not self._thread:
            with self._reading:
                for event in filter(None, (self._passed, *(event for event, _ in self._marks))):
                    cuda_events.give_back(old.device, event)
                self._let_go()
                self.stream, self._thread, thread.mark = stream, thread, never_compiled(self.mark)
            self.read()
        self.stream = stream

    def mark(self, event: Event) -> None:
        """Runs within the program's own `phase` too, so it must not raise."""
        if type(event) is Got or (type(event) is Left and event.phase == DATA):
            return
        try:
            if not cuda_events.capturing():
                self._marks.append((cuda_events.record(self.stream), event.time))
        except Exception as error:  # noqa: BLE001 (after a CUDA error, every call raises)
            self._lose(error)
        if len(self._marks) % _MAX_MARKS == _MAX_MARKS - 1:
            self.read()

    def read(self) -> None:
        """Record how far the device has come."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            if self._thread and not cuda_events.capturing():
                with torch.cuda.device(self.stream.device):  # a thread starts on device 0
                    record(self._reached(self._thread))
        except Exception as error:  # noqa: BLE001
            self._lose(error)
        finally:
            self._reading.release()

    def read_if_absent(self, collect_values: Callable[[], object]) -> None:
        """For another thread. Its queries would spoil a capture, which therefore waits for it."""
        if self._thread and clock.monotonic() - self._asked >= _ABSENT_SECONDS:
            with cuda_events.no_capture_begins:
                self.read()
                with suppress(RuntimeError):  # a CUDA error, which `read` reports
                    collect_values()

    def reset(self) -> None:
        self._let_go()
        self._reading, self._is_lost = threading.Lock(), False

    def _reached(self, thread: Thread) -> Reached:
        now, marks, times = clock.monotonic(), self._marks, []
        while marks and marks[0][0].query():
            event, recorded = marks.popleft()
            if self._passed:
                self._time += max(self._passed.elapsed_time(event), 0.0) * _SECONDS_PER_MS
                cuda_events.give_back(self.stream.device, self._passed)
            # It had not passed this mark when it was last asked, and now it has.
            self._time = min(max(self._time, recorded, self._asked), clock.monotonic())
            self._passed = event
            times.append((recorded, self._time))
        self._asked, is_idle = now, not marks and self.stream.query()
        return Reached(now, thread.serial, tuple(times), marks[0][1] if marks else now, is_idle)

    def _lose(self, error: Exception) -> None:
        process.raise_if_from_signal_handler(error)
        self._is_lost = True
        self._let_go()
        record(DeviceLost(clock.monotonic(), 0))
        for monitor in monitors:
            monitor.store.faults.report("integration", f"cannot time the GPU: {error!r}", "gpu")

    def _let_go(self) -> None:
        if self._thread:
            self._thread.mark, self._thread.is_usual = None, False
        self._thread, self._passed, self._marks = None, None, deque()


def name(device: Any) -> None:
    """Report the device's UUID as NVIDIA's tools write it. Older torch has none."""
    if uuid := str(getattr(torch.cuda.get_device_properties(device), "uuid", "")):
        uuid = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
        for monitor in monitors:
            monitor.store.update(RANK, {Labelled(catalog.DEVICE_INFO, (str(device), uuid)): 1})


follower = Follower()
process.in_forked_child(follower.reset)
