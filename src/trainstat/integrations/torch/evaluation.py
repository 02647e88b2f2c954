"""The evaluation phase, which is often recognised only after it has begun."""

from trainstat.tracking.timeline import EVALUATION, Mark, Timeline


class Evaluation:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.open = False
        self.pending = False  # open or paused; otherwise a step can spare the call to `end`
        self.paused: tuple[Mark, float] | None = None

    def begin(self, since: tuple[Mark, float] | None = None) -> None:
        if not self.open and self._timeline.is_training_thread():
            self.open = self.pending = True
            if since := since or self.paused:
                self._timeline.enter_since(EVALUATION, *since)
            else:
                self._timeline.enter(EVALUATION)

    def pause(self) -> None:
        """End an evaluation that may go on. If it does, the time in between is evaluation too."""
        self.end()
        self.paused, self.pending = (self._timeline.mark(), self._timeline.since), True

    def end(self) -> None:
        self.paused = None
        if self.open and self._timeline.is_training_thread():
            self.open = False
            self._timeline.leave(EVALUATION)
        self.pending = self.open
