"""What the Lightning and Transformers callbacks share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from trainstat.integrations.torch.finder import LoopFinder
from trainstat.integrations.torch.monitor import Monitor
from trainstat.registry import Registry, store_of
from trainstat.runtime import clock, process
from trainstat.store.store import Store
from trainstat.tracking.counts import Count, Counts
from trainstat.tracking.stopwatch import Stopwatch
from trainstat.tracking.timeline import Timeline

Kind = TypeVar("Kind", bound="type[LoopCallback]")


class LoopCallback:
    """Every member is private, since users' subclasses and the frameworks share this namespace."""

    def __init__(
        self,
        loops: Iterable[str],
        samples: Count[Any],
        tokens: Count[Any],
        registry: Registry | None,
    ) -> None:
        self._store = store_of(registry)
        self._anew = functools.partial(
            type(self), samples=samples, tokens=tokens, registry=registry
        )
        self._counts = Counts(self._store, "TrainstatCallback", samples, tokens)
        self._loops = {name: Loop(self._store, name) for name in loops}
        self._monitor: Monitor | None = None
        self._stands_in = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._anew, ()  # for spawned ranks and hyperparameter searches

    def _stand_in(self, finder: LoopFinder) -> None:
        """Measure on behalf of a program that did not ask, and give way to what it does itself."""
        self._stands_in = True
        for name, loop in self._loops.items():
            loop.wanted = functools.partial(finder.may_count, name)

    def _find_monitor(self) -> Monitor | None:
        self._monitor = Monitor.of(self._store)
        if self._monitor and not self._stands_in:  # else it wakes once the process trains
            self._monitor.wake()
        return self._monitor

    def _progress(self, step: int, planned: int | None) -> None:
        if self._monitor and "train" not in self._monitor.scalars.users_progress:
            self._monitor.scalars.progress(step, planned, "train")


def hooks_never_raise(kind: Kind) -> Kind:
    """A hook may meet any version of its framework, and a fault in it must not end the job."""
    for name, hook in [*vars(kind).items()]:
        if name.startswith("on_") or name in ("setup", "teardown"):
            setattr(kind, name, _guarded(hook))
    return kind


def _guarded(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def guarded(self: LoopCallback, *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001 (another version of the framework)
            process.raise_if_from_signal_handler(error)
            self._store.faults.report(
                "integration",
                f"TrainstatCallback.{hook.__name__} failed, so some metrics are absent: {error!r}. "
                "The job goes on; a newer trainstat may know this version of the framework",
                key="callback",
            )

    return guarded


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
