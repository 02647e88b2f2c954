"""The evaluation phase, which is often recognised only after it has begun."""

from msgspec import Struct

from trainstat.fold.timeline import Lane, Mark, Timeline
from trainstat.model.phases import EVALUATION


class Evaluation(Struct):
    timeline: Timeline
    lane: Lane
    is_open: bool = False
    paused: Mark | None = None

    def begin(self, now: float, since: Mark | None = None) -> None:
        if self.lane.within is None:
            self.is_open = True
            self.timeline.begin_evaluation(self.lane, now, since or self.paused)

    def pause(self, now: float) -> None:
        """End an evaluation that may go on. If it does, the time in between is evaluation too."""
        self.end(now)
        self.paused = self.timeline.mark(now)

    def end(self, now: float) -> None:
        if self.is_open:
            self.lane.leave(EVALUATION, now)
        self.is_open, self.paused = False, None
