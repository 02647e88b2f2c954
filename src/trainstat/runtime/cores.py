"""For how long the training thread has waited for a core."""

import time
from contextlib import suppress

from trainstat.runtime import cgroups, procfs


class CoreWait:
    """In the kernel's run queue, or under its cgroup's CPU limit if that took longer."""

    def __init__(self) -> None:
        self._files: list[str] | None = None
        self._last: tuple[int | None, float, float, float] | None = None
        self.total: float | None = None

    def read(self, thread: int | None) -> None:
        try:
            queued = int(procfs.read(f"/proc/self/task/{thread}/schedstat").split()[1]) / 1e9
        except (OSError, IndexError):
            return
        last, self._last = self._last, (thread, time.monotonic(), queued, self._throttled())
        self.total = self.total or 0.0
        if last and last[0] == thread:
            passed, *waits = (a - b for a, b in zip(self._last[1:], last[1:], strict=True))
            self.total += min(max(*waits, 0.0), passed)  # a cgroup adds up its cores' times

    def _throttled(self) -> float:
        if self._files is None:
            self._files = cgroups.limited_cpu_counters()
        seconds = 0.0
        for file in self._files:
            with suppress(OSError):
                counts = procfs.numbers(file)  # of version 2, or of version 1
                seconds += counts.get(b"throttled_usec", 0) / 1e6
                seconds += counts.get(b"throttled_time", 0) / 1e9
        return seconds
