"""The loops that a program or its framework declares: `track`, `step` and the callbacks."""

from msgspec import Struct

from trainstat.adapters.loop import Batch, Step
from trainstat.fold.books import DECLARED, FOUND, Books, Stopwatch
from trainstat.fold.events import EVAL, Closed, Counted, Epoch
from trainstat.fold.timeline import Lane
from trainstat.model.phases import CHECKPOINT, EVALUATION


class Declared(Struct):
    books: Books
    stopwatches: dict[int, Stopwatch] = {}  # by epoch
    last_steps: dict[str, float] = {}  # of the loops that call `step`

    def begin(self, epoch: Epoch, lane: Lane, began: float) -> Stopwatch:
        kind = FOUND if epoch.stands_in else DECLARED
        stopwatch = Stopwatch(self.books, epoch.name or "", kind, lane.asides, began, epoch.task)
        self.stopwatches[epoch.serial] = stopwatch
        return stopwatch.begin()

    def closed(self, event: Closed) -> None:
        if stopwatch := self.stopwatches.pop(event.epoch.serial, None):
            stopwatch.end(event.time, whole=event.whole)
            stopwatch.asides.add(stopwatch.began, event.time, stopwatch.task)

    def counted(self, step: Counted, lane: Lane) -> None:
        now, previous = step.time, self.last_steps.get(step.name)
        self.last_steps[step.name] = now
        # The first step of an evaluation began with it, not at the last step of the one before.
        if lane.within in (EVALUATION, CHECKPOINT):
            previous = max(previous or 0.0, lane.within_since)
        duration = None if previous is None else lane.asides.own_time(previous, now, step.task)
        items = self.books.get(step.name, DECLARED).items
        items += (
            Batch(step.samples, step.tokens, lane.take_wait()),
            Step(now, duration, step.samples),
        )
        self.books.steps += step.name != EVAL
