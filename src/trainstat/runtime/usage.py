"""The memory and CPU time of this process and its workers, within a budget of CPU time."""

import os
import time
from contextlib import suppress

from trainstat import catalog
from trainstat.catalog import Metric
from trainstat.runtime import cgroups, evidence, family, launcher, procfs

_LIST_SECONDS, _LIMIT_SECONDS = 5.0, 60.0


class _Budget:
    """Allows work that takes `share` of a core on average, and `burst` seconds at once."""

    def __init__(self, share: float, burst: float) -> None:
        self._share, self._burst = share, burst
        self._left, self._refilled = burst, time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._refilled) * self._share, self._burst)
        self._refilled = now
        return self._left > 0

    def __enter__(self) -> None:
        self._began = time.thread_time()

    def __exit__(self, *_: object) -> None:
        if self._left > 0:  # else it was forced, which must not use up the hours to come
            self._left -= time.thread_time() - self._began


class Usage:
    """Use it from one thread at a time."""

    def __init__(self) -> None:
        self.has_started_ranks = False
        self.is_idle = False  # the rank may be waiting for a child, which must be seen in time
        self._listing = _Budget(0.00015, 0.02)  # finding the workers: a file for each thread
        self._counting = _Budget(0.00015, 0.01)  # two files for each worker
        self._walking = _Budget(0.0001, 0.1)  # each worker's page tables
        self._workers: list[int] = []
        self._ranks: list[int] = []
        self._shared: dict[int, int] = {}  # each worker's shared bytes, the stalest first
        self._latest_shared = 0
        self._workers_memory = 0
        self._others_cpu = 0.0
        self._ranks_cpu: dict[int, float] = {}
        self._limit: int | None = None
        self._kill_counter = ""
        self._list_due = self._limit_due = self._kills_due = 0.0

    def look(self, *, fresh: bool = False) -> bool:
        """List the descendants again, if the budget allows it. Returns whether it did."""
        if not (self._listing.allows() or fresh or self.is_idle):
            return False
        with self._listing:
            self._workers, self._ranks = family.descendants()
        self.has_started_ranks |= bool(self._ranks)
        self._list_due = time.monotonic() + _LIST_SECONDS
        return True

    def read(self, *, fresh: bool = False) -> dict[Metric, float]:
        """Without `fresh`, the workers' part is as old as the budget demands."""
        listed = (fresh or time.monotonic() >= self._list_due) and self.look(fresh=fresh)
        if listed or ((self._workers or self._ranks) and self._counting.allows()):
            with self._counting:
                resident = self._count()
            if listed or len(resident) == len(self._workers):  # else there may be new ones
                self._weigh(resident)
        values = {
            catalog.RANK_PID: float(os.getpid()),
            catalog.RANK_CPU: time.process_time() + self._others_cpu,
        }
        if self.has_started_ranks and not launcher.may_start_peers():
            values[catalog.RANK_CHILDREN] = len(self._ranks)
        with suppress(OSError):
            values[catalog.RANK_MEMORY] = procfs.resident_bytes("self") + self._workers_memory
            if self._limit is None or time.monotonic() > self._limit_due:
                self._limit = cgroups.memory_limit(folders := cgroups.folders())
                self._kill_counter = cgroups.kill_counter(folders)
                self._limit_due = time.monotonic() + _LIMIT_SECONDS
            values[catalog.RANK_MEMORY_LIMIT] = self._limit
        if time.monotonic() > self._kills_due:
            self._kills_due = time.monotonic() + _LIST_SECONDS
            evidence.count_kills(self._kill_counter)
        return values

    def _count(self) -> dict[int, int]:
        """Add up the CPU time of others, and return each worker's resident bytes."""
        # Asked first, so that a worker that is reaped meanwhile is not counted twice.
        times = os.times()
        resident, cpu = {}, times.children_user + times.children_system
        reaped_ranks = set(self._ranks_cpu)
        for pid in (*self._workers, *self._ranks):
            with suppress(OSError):
                ticks = sum(map(int, procfs.stat(pid)[procfs.CPU_TICKS]))
                seconds = ticks / os.sysconf("SC_CLK_TCK")
                reaped_ranks.discard(pid)
                if pid in self._ranks or pid in self._ranks_cpu:
                    self._ranks_cpu[pid] = seconds
                else:
                    cpu += seconds
                    resident[pid] = procfs.resident_bytes(pid)
        # The kernel adds a reaped child's time to ours, even if it was a rank.
        cpu -= sum(self._ranks_cpu[pid] for pid in reaped_ranks)
        self._others_cpu = max(self._others_cpu, cpu)
        return resident

    def _weigh(self, resident: dict[int, int]) -> None:
        """Take what each worker shares off its resident size.

        Finding that out walks the worker's page tables, so it is done in turns. Meanwhile its last
        figure stands, or for a new worker that of the latest sibling.
        """
        known = {pid: size for pid, size in self._shared.items() if pid in resident}
        for pid in [*(resident.keys() - known.keys()), *known]:
            if not self._walking.allows():
                break
            with self._walking, suppress(OSError, KeyError):
                sizes = procfs.numbers(f"/proc/{pid}/smaps_rollup")
                self._latest_shared = 1024 * sizes[b"Shared_Dirty"]  # clean pages are files'
                resident[pid] = self._latest_shared + 1024 * sizes[b"Private_Dirty"]
                known.pop(pid, None)
                known[pid] = self._latest_shared
        self._shared = known
        self._workers_memory = sum(
            max(size - known.get(pid, self._latest_shared), 0) for pid, size in resident.items()
        )
