"""Polling `watch` sources, each on its own thread, so that a hung one holds up nothing else."""

from collections.abc import Callable
from time import monotonic

from trainstat.runtime import threads
from trainstat.stats import MemoryPoolStats, ProfilingStats
from trainstat.store.faults import Faults
from trainstat.store.worker import Worker

Source = Callable[[], MemoryPoolStats | ProfilingStats | None]
Record = Callable[[MemoryPoolStats | ProfilingStats, str], None]

PATIENCE = 0.1  # seconds that a snapshot waits for sources that are usually quick
HUNG_AFTER = 2.0
_MAX_PER_NAME = 4


class Watchers:
    def __init__(self, record: Record, lose: Callable[[type, str], None], faults: Faults) -> None:
        self._record, self._lose, self._faults = record, lose, faults
        self._watchers: list[_Watcher] = []  # oldest first
        self._lock = threads.RLock()  # never held while a source runs

    def add(self, source: Source, name: str) -> None:
        watcher = _Watcher(source, name, self._deliver, self._faults)
        with self._lock:
            self._watchers.append(watcher)
            # A source's type is known only once it is polled. With no exporter that never
            # happens, so no source would replace another, and they would pile up.
            for old in [other for other in self._watchers if other.name == name][:-_MAX_PER_NAME]:
                if old.is_pool is None:
                    self._stop(old)
        watcher.start()  # now, since Python 3.12 starts no thread during exit

    def remove(self, name: str | None = None) -> None:
        """Stop the watchers of `name`, or all of them. None of them records after this."""
        with self._lock:
            for watcher in [*self._watchers]:
                if name in (None, watcher.name):
                    self._stop(watcher)

    def poll(self, patience: float = PATIENCE) -> None:
        """Ask every source for a fresh value. A late answer shows in a later snapshot."""
        deadline = monotonic() + patience
        tickets = []
        for watcher in [*self._watchers]:
            busy = watcher.busy_for()
            if busy > HUNG_AFTER:
                watcher.complain(f"has not returned for {HUNG_AFTER:g} s")
                self._deliver(watcher, None)
            elif busy < patience:
                ticket = watcher.request()
                if watcher.took < patience:
                    tickets.append(ticket)
        for ticket in tickets:
            ticket.wait(deadline)

    def _stop(self, watcher: "_Watcher") -> None:
        self._watchers.remove(watcher)
        watcher.source = lambda: None
        watcher.request(last=True)

    def _deliver(self, watcher: "_Watcher", stats: MemoryPoolStats | ProfilingStats | None) -> None:
        """None says that the source has failed, so its gauges are no longer known."""
        with self._lock:
            if stats is None:
                if watcher.is_pool is not None and watcher in self._watchers:
                    self._lose(MemoryPoolStats if watcher.is_pool else ProfilingStats, watcher.name)
                return
            watcher.is_pool = isinstance(stats, MemoryPoolStats)
            # Two sources of one type and name would look like endless resets: the newest stays.
            kind = watcher.name, watcher.is_pool
            for old in [w for w in self._watchers if (w.name, w.is_pool) == kind][:-1]:
                self._stop(old)
            if watcher in self._watchers:
                self._record(stats, watcher.name)


class _Watcher(Worker):
    def __init__(
        self, source: Source, name: str, deliver: Callable[..., None], faults: Faults
    ) -> None:
        super().__init__("watch", faults)
        self.source, self.name, self._deliver = source, name, deliver
        self.took = 0.0
        self.is_pool: bool | None = None  # None until the source has returned stats
        self._log_key = object()

    def job(self) -> bool:
        try:
            stats: object = self.source()
        except BaseException as error:  # noqa: BLE001 (even SystemExit, which would end the thread)
            self.complain(f"raised {error!r}")
            self._deliver(self, None)
            return False
        finally:
            self.took = self.busy_for()
        if isinstance(stats, MemoryPoolStats | ProfilingStats):
            self._deliver(self, stats)
        elif stats is not None:
            self.complain(
                f"returned a {type(stats).__name__}. It must return MemoryPoolStats or "
                "ProfilingStats; polling would count an event again and again, so record() those"
            )
        return True

    def complain(self, problem: str) -> None:
        message = f"the source watched as {self.name!r} {problem}"
        self.faults.report("watch", message, key=self._log_key)
