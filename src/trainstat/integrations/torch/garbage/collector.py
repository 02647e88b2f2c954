"""Python's cycle collector: every pause, and what a budgeted share of collections free.

This runs inside `gc.callbacks`, in any thread and at any allocation, so it must not log or lock.
"""

import gc
from collections.abc import Callable

from trainstat import catalog
from trainstat.fold.events import Collected
from trainstat.integrations.torch.garbage.census import Census
from trainstat.integrations.torch.patching.dynamo import never_compiled
from trainstat.runtime import clock
from trainstat.stats import GcStats
from trainstat.store.store import Store
from trainstat.tracking.log import Log

NAME = "python"
SHARE = 0.0002  # of wall time, for the census of young collections, and again for full ones


class _Budget:
    """Seconds of work, earned at `SHARE` and saved up to `burst`."""

    def __init__(self, burst: float) -> None:
        self._burst = burst
        self._full_at = 0.0

    def allows(self, now: float) -> bool:
        return (self._full_at - now) * SHARE < self._burst

    def spend(self, start: float, end: float) -> None:
        self._full_at = max(self._full_at, start) + (end - start) / SHARE


class CycleCollector:
    def __init__(self, store: Store, alive: Callable[[], bool]) -> None:
        self._store, self._alive, self._log = store, alive, store.part(Log)
        self._young, self._old = _Budget(burst=0.02), _Budget(burst=0.1)
        self._started: float | None = None
        self._census: Census | None = None
        self._error: str | None = None
        self._met_unsized = self._error_reported = False
        self.callback = never_compiled(self._callback)
        store.update(NAME, {catalog.GC_PAUSE: ()})

    def log_problems(self) -> None:
        faults = self._store.faults
        if self._met_unsized:
            faults.warn("collected sparse or meta tensors are counted, but their bytes are not")
        if self._error and not self._error_reported:
            self._error_reported = True
            faults.report("integration", f"cannot count collected tensors: {self._error}")

    def _callback(self, phase: str, info: dict[str, int]) -> None:
        if not self._alive():
            self._census = None
            if gc.callbacks[-1:] == [self.callback]:  # removing any other would skip the next
                gc.callbacks.pop()
        elif phase == "start":
            self._start(info["generation"])
        elif self._started is not None:
            self._stop(self._started)

    def _start(self, generation: int) -> None:
        self._started = now = clock.monotonic()
        self._census = None
        # Beside a full collection the young generations cost little, so it always takes them in.
        if self._error or not (generation == 2 or self._young.allows(now)):
            return
        try:
            census = Census()
            census.add(*((1, 0) if generation else (0,)))
            self._young.spend(now, now := clock.monotonic())
            if generation == 2 and self._old.allows(now):
                census.add(2)
                self._old.spend(now, clock.monotonic())
        except (MemoryError, RecursionError):
            pass  # the state of the program at this moment, not a fault that will last
        except Exception as error:  # noqa: BLE001 (another version of torch)
            self._error = repr(error)
        else:
            self._census = census

    def _stop(self, started: float) -> None:
        census, self._census, self._started = self._census, None, None
        if self._error:
            self._store.update(NAME, {catalog.GC_CYCLES: 1})
        else:
            tensors, size, unsized = census.result() if census else (0, 0, False)
            self._met_unsized |= unsized
            self._store.record(GcStats(collected=tensors, freed_bytes=size), NAME)
        now = clock.monotonic()
        self._store.update(NAME, {catalog.GC_PAUSE: (now - started,)})
        self._log.add(Collected(now, 0, now - started))
