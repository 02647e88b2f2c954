"""A framework's loops, followed through its callbacks instead of through an iterator."""

from collections.abc import Callable

from trainstat.runtime import clock
from trainstat.store.store import Store
from trainstat.tracking.stopwatch import Stopwatch
from trainstat.tracking.timeline import Timeline


class Loop:
    """One named loop. Frameworks skip calls, on resuming for one, so any order is accepted."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._stopwatch: Stopwatch | None = None
        # For a callback that trainstat added: false once the program measures this loop itself.
        self.wanted: Callable[[], bool] = lambda: True

    def begin(self) -> None:
        if self._stopwatch is None and self.wanted():
            self._stopwatch = Stopwatch(self._store, self._name, clock.monotonic())
            self._stopwatch.timeline.end_startup()

    def waited(self) -> float | None:
        """The time spent drawing batches since the previous call."""
        return self._store.part(Timeline).take_wait()

    def batch(self, samples: int | None, tokens: int | None, waited: float | None) -> None:
        self.end_step()
        if not self.wanted():
            self._stopwatch = None
        if self._stopwatch is not None:
            self._stopwatch.batch(samples, tokens, waited)

    def end_step(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.end_step(clock.monotonic())

    def end(self, *, whole: bool) -> None:
        stopwatch, self._stopwatch = self._stopwatch, None
        if stopwatch is not None:
            stopwatch.end(whole=whole)
