"""One epoch of one loader, as the loop finder sees it."""

from threading import get_ident
from typing import Any

from trainstat.runtime import clock, process
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.timeline import Mark

TRAIN, EVAL = "train", "eval"

_MAX_WAITING = 1024


class Feed:
    def __init__(self, finder: Any, loader: int, made: float, set_up: float, tracked: bool) -> None:
        self._finder, self.loader = finder, loader
        self.made = made  # when its iterator was created
        self.thread = get_ident()  # the one that draws from it
        self.mark: Mark = {}  # the phases' times at `began`
        self.tracked = tracked  # by the program, which then counts it itself
        self.role: str | None = None  # TRAIN or EVAL, once that is known
        self.began = self.asked = clock.monotonic() - set_up
        self.drawn = 0
        # The batches that are not counted yet: samples, when it was asked for, and the wait.
        self.waiting: list[tuple[int | str | None, float, float]] = []
        self.used = False  # by any forward pass
        self.evaluated = False  # by one that cannot be training
        self.updates = 0  # of the weights, in the whole process, before its latest batch
        self.step = -1  # the number of the loop's step that its latest counted batch was in
        self.over: float | None = None  # when it ran out or was dropped
        self.whole = self.peeked = False

    def requested(self) -> None:
        if self.drawn or self.peeked:
            self.asked = clock.monotonic()
        try:
            self._finder.requested(self)
        except Exception as error:  # noqa: BLE001
            self._absorb(error)

    def fetched(self, batch: object = None, size: BatchSize | None = None) -> None:
        waited = clock.monotonic() - self.asked
        self.drawn += 1
        samples = self._finder.samples_in(batch, size) if size else None
        self.waiting.append((samples, self.asked, waited))
        del self.waiting[:-_MAX_WAITING]
        try:
            self._finder.fetched(self)
        except Exception as error:  # noqa: BLE001
            self._absorb(error)

    def ended(self, whole: bool) -> None:
        self.over, self.whole = clock.monotonic(), whole
        try:
            self._finder.ended(self)
        except Exception as error:  # noqa: BLE001
            self._absorb(error)

    def was_a_peek(self, others: list["Feed"], *, has_trained: bool) -> bool:
        """Whether it gave its batches before the loop that now trains had its iterator.

        `has_trained` says that an earlier epoch of the same loader was training.
        """
        _, asked, waited = self.waiting[-1]
        later = [other for other in others if other.made > asked + waited and other is not self]
        return any(
            other.loader == self.loader or not (other.over or has_trained) for other in later
        )

    def _absorb(self, error: Exception) -> None:
        """For a tracked loader or a dropped iterator, no probe is around to catch a fault."""
        process.raise_if_from_signal_handler(error)
        self._finder.faults.report("internal", f"cannot follow a loader: {error!r}", "feed")
