"""Where a rank's time has gone since its first step, for advice and for goodput."""

from collections import deque
from contextlib import suppress
from statistics import StatisticsError, correlation, fmean, median

from msgspec import Struct

from trainstat import catalog
from trainstat.model.facts import Costs
from trainstat.model.phases import CHECKPOINT, COMPILE, STARTUP
from trainstat.model.snapshot import Activity, Snapshot, Updates
from trainstat.model.values import Histogram

_LONG_PAUSE_SECONDS = 0.01
_BLOCKS = 32
_RECOMPILES = 3  # an evaluation and a last, short batch cause two
_LINKED = -0.35  # the correlation of a batch's size with the wait after it


class _Reading(Struct, frozen=True):
    steps: float
    phases: dict[str, float]
    pauses: float
    long_pauses: float


class _Block(Struct, frozen=True):
    """Shares of the time of some updates."""

    least: float  # had each waited only as long as the luckiest
    more: float
    link: float


class Meter:
    """Time after the latest step is left out, so a hang or a last checkpoint costs nothing."""

    def __init__(self) -> None:
        self.saved_after: float | None = None  # so many seconds in steps: its latest checkpoint
        self._first: _Reading | None = None
        self._last: _Reading | None = None
        self._ended = dict.fromkeys((CHECKPOINT, COMPILE), 0.0)  # their seconds, when last over
        self._times = dict.fromkeys(self._ended, 0)
        self._activity = Activity()
        self._blocks: deque[_Block] = deque(maxlen=_BLOCKS)

    def add(self, snapshot: Snapshot, phases: dict[str, float], steps: float, took: float) -> None:
        activity = snapshot.activity or Activity()
        within = snapshot.traceback.phase if snapshot.traceback else activity.phase
        for phase, before in self._ended.items():
            if within != phase and phases.get(phase, 0.0) > before:
                self._ended[phase] = phases[phase]
                self._times[phase] += self._first is not None
                if phase == CHECKPOINT:
                    self.saved_after = took
        if steps > (self._last.steps if self._last else 0) and snapshot.state != "died":
            self._last = _Reading(steps, phases, *_pauses(snapshot))
            self._first = self._first or self._last
        if snapshot.state == "running":
            if activity.updates and activity.updates != self._activity.updates:
                self._blocks.append(_block(activity.updates))
            self._activity = activity

    def per_step(self) -> dict[str, float]:
        """The mean seconds in each phase."""
        first, last = self._first, self._last
        if not first or not last or last is first:
            return {}
        spent = {p: x - first.phases.get(p, 0.0) for p, x in last.phases.items() if p != STARTUP}
        return {phase: x / (last.steps - first.steps) for phase, x in spent.items() if x > 0}

    def costs(self) -> Costs | None:
        first, last, per_step, blocks = self._first, self._last, self.per_step(), self._blocks
        if not (first and last and per_step):
            return None
        step = sum(per_step.values())
        seconds = step * (last.steps - first.steps)
        is_linked = len(blocks) > 1 and median(block.link for block in blocks) <= _LINKED
        return Costs(
            seconds,
            {phase: x / step for phase, x in per_step.items()},
            saves=self._times[CHECKPOINT],
            compiles=self._times[COMPILE] if self._activity.recompiles >= _RECOMPILES else 0,
            workers=self._activity.workers,
            pauses=(pauses := (last.pauses - first.pauses) / seconds),
            long_pauses=min((last.long_pauses - first.long_pauses) / seconds, pauses),
            transfers=median(block.least for block in blocks) if blocks else None,
            uneven=median(block.more for block in blocks) if is_linked else 0.0,
        )


def _pauses(snapshot: Snapshot) -> tuple[float, float]:
    """The collector's seconds, and the most that its long pauses can have taken."""
    found = (values.get(catalog.GC_PAUSE.name) for values in snapshot.values.values())
    if not isinstance(pauses := next(filter(None, found), None), Histogram):
        return 0.0, 0.0
    buckets = zip(catalog.GC_PAUSE.buckets[1:], pauses.counts[1:], pauses.counts, strict=False)
    return pauses.sum, sum(top * (a - b) for top, a, b in buckets if top > _LONG_PAUSE_SECONDS)


def _block(updates: Updates) -> _Block:
    waits, link = updates.waits or (0.0,), 0.0
    with suppress(StatisticsError):  # all sizes are the same
        link = correlation(updates.sizes, waits)
    step = max(updates.seconds, 1e-9) / len(waits)
    return _Block(min(waits) / step, (fmean(waits) - min(waits)) / step, link)
