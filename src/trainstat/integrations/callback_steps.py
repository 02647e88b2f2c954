"""A framework's loops, followed through its callbacks instead of through an iterator."""

from trainstat.runtime import clock
from trainstat.store.store import Store
from trainstat.tracking.stopwatch import Stopwatch, own_time


class Loop:
    """One named loop. Frameworks skip calls, on resuming for one, so any order is accepted."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._stopwatch: Stopwatch | None = None
        self._waiting_since: float | None = None

    def begin(self, head_start: float = 0.0) -> None:
        if self._stopwatch is None:
            self._stopwatch = Stopwatch(self._store, self._name, head_start)
            self._waiting_since = self._stopwatch.started

    def not_waiting(self, *, until_now: bool) -> None:
        """Say that the time since the last step went on something other than data.

        If that may go on after this call, the coming batch's wait is not known.
        """
        self._waiting_since = clock.monotonic() if until_now else None

    def waited(self) -> float | None:
        since = self._waiting_since
        return None if since is None else own_time(since, clock.monotonic())

    def batch(self, samples: int | None, tokens: int | None, waited: float | None) -> None:
        self.end_step()
        if self._stopwatch is not None:
            self._stopwatch.batch(samples, tokens, waited)

    def end_step(self) -> None:
        if self._stopwatch is not None and self._stopwatch.in_step:
            self._stopwatch.end_step()
            self._waiting_since = self._stopwatch.started

    def end(self, *, whole: bool) -> None:
        self.end_step()
        if self._stopwatch is not None:
            self._stopwatch.end(whole=whole)
            self._stopwatch = None
