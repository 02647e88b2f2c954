"""Counting the batches, steps and epochs of a loop that the finder has recognised."""

from trainstat.integrations.torch.feed import Feed
from trainstat.store.store import Store
from trainstat.tracking.stopwatch import Stopwatch

_ENDED = -1


class FoundLoop:
    """The training loop or the evaluation loop, which may draw from several loaders.

    A batch begins a step. One from another loader joins that step, unless the weights were updated
    in between. The epochs are those of one loader, the lead.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.lead: Feed | None = None
        self.left_to_user = False  # the program measures this loop itself
        self.counted = False  # trainstat has recorded something of it on the program's behalf
        self._store, self._name = store, name
        self._stopwatch: Stopwatch | None = None
        self._step = 0  # the number of the latest step
        self._updates = _ENDED  # of the weights before that step, for as long as it is open

    def begin_epoch(self, lead: Feed, *, record: bool) -> None:
        self.lead = lead
        if record:
            self._stopwatch = Stopwatch(self._store, self._name, lead.waiting[0][1])

    def end_epoch(self, *, whole: bool) -> None:
        if self.lead and self.lead.step == self._step:  # or another loader's step goes on
            self._updates = _ENDED
        stopwatch, self._stopwatch, self.lead = self._stopwatch, None, None
        if stopwatch:
            stopwatch.end(whole=whole)

    def requested(self, feed: Feed) -> None:
        """A step ends when one of its loaders is asked for the next batch."""
        if feed.step == self._step:
            self._updates = _ENDED
            if self._stopwatch:
                self._stopwatch.end_step(feed.asked)

    def count(self, feed: Feed, *, warn: bool) -> int:
        """Count the feed's waiting batches, and return how many steps they began."""
        batches, feed.waiting = feed.waiting, []
        stopwatch, first = self._stopwatch, self._step
        for size, asked, waited in batches:
            if begins := feed.step == self._step or feed.updates > self._updates:
                if stopwatch and self._updates != _ENDED:
                    stopwatch.end_step(asked)
                self._step, self._updates = self._step + 1, feed.updates
            feed.step = self._step
            if stopwatch is None:
                continue
            samples = None if isinstance(size, str) else size
            if samples is None and warn:
                self._store.faults.warn(
                    f"cannot count the samples in a batch of the {self._name} loop: {size}. "
                    "trainstat.track(loader, samples=...) would",
                    key=("found samples", self._name),
                )
            if begins:
                stopwatch.batch(samples, None, waited)
            else:
                stopwatch.another_batch(samples, waited)
        return self._step - first

    def stop_recording(self) -> None:
        self._stopwatch = None

    def leave_to_user(self) -> None:
        """Take back what was recorded, which the program's own figures would repeat."""
        self.left_to_user, self._stopwatch = True, None
        if self.counted:
            self._store.channels["loop"].pop(self._name, None)
