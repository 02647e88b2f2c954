"""A rank that the others keep waiting for, step after step."""

from collections.abc import Iterator
from statistics import median

from trainstat.diagnosis import slices, words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.slices import Shares, Slice
from trainstat.diagnosis.trail import COMMUNICATION, Trail
from trainstat.model.finding import Finding

LOST_IN_EACH, LOST_IN_ALL = 0.10, 0.15  # shares of the time, in each slice and in all together
_SLOWER_STEPS = 1.1  # than a pipeline's best
_BEST_STEPS = 10  # in a slice that may count as its best
_ADVICE = {"data": "Check its loader's workers, its storage and its share of the data."}
_USUAL_ADVICE = (
    "Check its device and CPU for throttling or other users, and the size of its batches."
)


def find(job: Job) -> Iterator[Finding]:
    trails = [trail for trail in job.reporting if trail.activity.phase]
    if len(trails) < 2 or not (recent := slices.latest(trails)):
        return
    whole = slices.whole(recent)
    shares, step = slices.training(trails, whole)
    before = None
    if any(trail.activity.pipelined for trail in trails):  # stages differ by design
        before = _at_best(trails, whole, step)
        if before is None:
            return
    suspects = _slow(shares, before, LOST_IN_ALL)
    for piece in recent:
        if suspects:
            suspects &= _slow(slices.training(trails, piece)[0], before, LOST_IN_EACH)
    for index in sorted(suspects):
        usual = _usual(index, shares, before)
        phase = max(usual, key=lambda phase: shares[index][phase] - usual[phase])
        yield job.finding(
            "straggler",
            trails[index],
            whole.start,
            f"Rank {trails[index].rank} «holds|held» the others up: it «spends|spent» "
            f"{words.duration(shares[index][phase] * step)} of each {words.duration(step)} step in "
            f"{phase}, against {words.duration(usual[phase] * step)} "
            f"{'before' if before else 'on the others'}.",
            _ADVICE.get(phase, _USUAL_ADVICE),
            phase=phase,
        )


def _at_best(trails: list[Trail], now: Slice, step: float) -> list[Shares] | None:
    """The shares when the steps were quickest, if they have slowed since."""
    start = max(trail.table.times[0] for trail in trails)
    earlier = slices.backwards(slices.pacer(trails) or trails[0], now.start, _BEST_STEPS)
    known = (piece for piece in earlier if piece.start >= start)
    if best := min(known, key=lambda piece: (piece.end - piece.start) / piece.steps, default=None):
        shares, best_step = slices.training(trails, best)
        return shares if step >= _SLOWER_STEPS * best_step else None
    return None


def _slow(shares: list[Shares], before: list[Shares] | None, least: float) -> set[int]:
    """The ranks whose own work takes at least this share of the time more than it should."""
    own = [_own(each) for each in shares]
    if before:
        earlier = [_own(each) for each in before]
        return {
            i for i in range(len(own)) if own[i] - earlier[i] * _scale(i, own, earlier) >= least
        }
    waits = [each[COMMUNICATION] for each in shares]
    return {
        i
        for i in range(len(own))
        if own[i] - min(own) >= least  # spares most ranks the medians
        and own[i] - _of_others(i, own) >= least
        and _of_others(i, waits) - waits[i] >= least / 2
    }


def _usual(index: int, shares: list[Shares], before: list[Shares] | None) -> Shares:
    """What this rank's shares should be: the others', or in a pipeline its own earlier ones."""
    phases = [phase for phase in shares[index] if phase != COMMUNICATION]
    if before:
        scale = _scale(index, [*map(_own, shares)], [*map(_own, before)])
        return {phase: before[index].get(phase, 0.0) * scale for phase in phases}
    return {p: _of_others(index, [each.get(p, 0.0) for each in shares]) for p in phases}


def _own(shares: Shares) -> float:
    return sum(shares.values()) - shares[COMMUNICATION]


def _of_others(index: int, values: list[float]) -> float:
    return median(values[:index] + values[index + 1 :])


def _scale(index: int, own: list[float], earlier: list[float]) -> float:
    """By how much the other stages' shares have changed."""
    return (sum(own) - own[index]) / max(sum(earlier) - earlier[index], 1e-9)
