"""When the device does what. Times are computed, on the clock that all processes share.

So a thread that wakes late may learn of a time late, but it does not change that time.
"""

import _thread
import ctypes
import math
import os
import sys
import threading
import time
from collections import deque

SLOTS = int(os.environ.get("SIMULATOR_QUEUE", 1024))
libc = ctypes.PyDLL(None)  # its calls keep the GIL
lock = threading.RLock()
queues = []
observers = []  # each is called with every operation that is launched
chores = []  # each is called with the time, now and then
_HOLDS_GIL = os.environ.get("SIMULATOR_HOLD_GIL") == "1"
_POLL = 0.002


class Operation:
    """A kernel, a copy, an event, a wait or a collective. An unknown time is infinite."""

    def __init__(self, seconds=0.0, after=None, meeting=None, then=None):
        self.seconds, self.after, self.meeting, self.then = seconds, after, meeting, then
        self.launched = self.start = self.end = math.inf

    def plan(self, stream_is_free):
        self.start = max(self.launched, stream_is_free, self.after.end if self.after else 0)
        if self.start < math.inf:
            self.after = None
            self.end = (self.meeting(self.start) if self.meeting else self.start) + self.seconds
        return self.end < math.inf

    def is_done(self):
        return advance() >= self.end


class Queue:
    """A stream: it runs its operations in order."""

    def __init__(self):
        self.id, self.capture, self.last = len(queues), None, None
        self._planned, self._unplanned, self._free_at = deque(), deque(), 0.0
        queues.append(self)

    def launch(self, operation):
        if self.capture:
            self.capture.append(lambda queue: queue.launch(_copy_of(operation)))
            return operation
        if len(self._planned) + len(self._unplanned) >= SLOTS:
            advance()
            if len(self._planned) + len(self._unplanned) >= SLOTS:
                # The driver frees slots in batches.
                slot = [*self._planned, *self._unplanned][SLOTS // 32]
                _wait_with_gil(slot) if _HOLDS_GIL else wait(slot)
        with lock:
            operation.launched, self.last = time.monotonic(), operation
            self._unplanned.append(operation)
            if len(self._unplanned) == 1:
                self.plan()
            for observer in observers:
                observer(operation)
        return operation

    def mark(self):
        return self.launch(Operation())

    def wait_for(self, operation):
        if operation and not self.capture:
            self.launch(Operation(after=operation))

    def plan(self):
        count = len(self._planned)
        while self._unplanned and self._unplanned[0].plan(self._free_at):
            self._planned.append(operation := self._unplanned.popleft())
            self._free_at = operation.end
        return len(self._planned) > count

    def retire(self, now):
        while self._planned and self._planned[0].end <= now:
            if then := self._planned.popleft().then:
                then()


def advance():
    """Plan all that can be planned, and return the time."""
    with lock:
        while any(queue.plan() for queue in queues):
            pass
        now = time.monotonic()
        for queue in queues:
            queue.retire(now)
        return now


def wait(operation):
    while operation and (left := operation.end - advance()) > 0:
        time.sleep(_POLL / 4 if left == math.inf else min(left, 0.05))


def start():
    """The thread that stands for the hardware and for NCCL's watchdog. `threading` lacks it."""

    def run():
        while True:
            _do_chores()
            time.sleep(_POLL)

    _thread.start_new_thread(run, ())


def _do_chores():
    with lock:
        now = advance()
        for chore in chores:
            chore(now)
        return now


def _wait_with_gil(operation):
    """As a binding that does not release the GIL. This thread then does the device's chores."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        while _do_chores() < operation.end:
            libc.usleep(int(_POLL * 1e6))
    finally:
        sys.setswitchinterval(interval)


def _copy_of(operation):
    return Operation(operation.seconds, None, operation.meeting, operation.then)
