"""The latest stretch of training, cut into slices, and where each rank's time went in one."""

from collections.abc import Iterator
from itertools import islice, pairwise
from statistics import fmean

from msgspec import Struct

from trainstat import catalog
from trainstat.diagnosis.trail import COMMUNICATION, SET_ASIDE, STEP_SECONDS, STEPS, Trail

SLICES = 6  # a cause must show in each of so many
SLICE_SECONDS, SLICE_STEPS = 5.5, 2  # the least in one
_STALE_SECONDS = 120.0  # since the last step

Shares = dict[str, float]


class Slice(Struct, frozen=True):
    start: float
    end: float
    steps: float


def backwards(trail: Trail, end: float, steps: int = SLICE_STEPS) -> Iterator[Slice]:
    """Slices from `end` back to the first step. Each begins and ends just after a step."""
    points = trail.table.points(STEPS)
    marks = [now for before, now in pairwise(points) if now[1] > before[1] and now[0] <= end]
    later = marks[-1] if marks else (0.0, 0.0)
    for mark in reversed(marks):
        if later[0] - mark[0] >= SLICE_SECONDS and later[1] - mark[1] >= steps:
            yield Slice(mark[0], later[0], later[1] - mark[1])
            later = mark


def pacer(trails: list[Trail]) -> Trail | None:
    """The rank by whose steps the slices of all are cut."""
    return next((trail for trail in trails if trail.first_step), None)


def latest(trails: list[Trail]) -> list[Slice]:
    """The last `SLICES`, the latest first; none if a rank has not been training for so long."""
    if (lead := pacer(trails)) is None:
        return []
    end = min(trail.latest.heartbeat for trail in trails)
    slices = [*islice(backwards(lead, end), SLICES)]
    stale = max(_STALE_SECONDS, 3 * (lead.step_seconds or 0))
    if len(slices) < SLICES or end - slices[0].end > stale:
        return []
    return slices if all(trail.table.times[0] <= slices[-1].start for trail in trails) else []


def whole(slices: list[Slice]) -> Slice:
    return Slice(slices[-1].start, slices[0].end, sum(piece.steps for piece in slices))


def by_phase(trail: Trail, start: float, end: float) -> Shares:
    """In seconds. A GPU is asked only now and then, so its phases are scaled to fill the time."""
    metric = catalog.PHASE_SECONDS
    seconds = {p: trail.table.increase((metric, p), start, end) for p in trail.by_phase(metric)}
    if trail.has_device and (total := sum(seconds.values())):
        return {phase: value * (end - start) / total for phase, value in seconds.items()}
    return seconds


def training(trails: list[Trail], piece: Slice) -> tuple[list[Shares], float]:
    """Each rank's shares by phase, and the seconds of a step.

    The time for which any rank evaluates, saves or compiles is left out for all.
    """
    ranks = [by_phase(trail, piece.start, piece.end) for trail in trails]
    asides = [sum(rank.pop(phase, 0.0) for phase in SET_ASIDE) for rank in ranks]
    longest = max(asides)
    seconds = max(piece.end - piece.start - longest, 1e-9)
    shares = []
    for trail, rank, aside in zip(trails, ranks, asides, strict=True):
        rank[COMMUNICATION] = max(rank.get(COMMUNICATION, 0.0) - (longest - aside), 0.0)
        own = {phase: min(value / seconds, 1.0) for phase, value in rank.items()}
        device = {p: t * piece.steps / seconds for p, t in _sampled(trail, piece).items()}
        shares.append(_on_device(own, device) if device else own)
    lead = pacer(trails) or trails[0]
    if lead.has_device:  # its count of steps is up to a second old
        return shares, lead.table.increase(STEP_SECONDS, piece.start, piece.end) / piece.steps
    return shares, seconds / piece.steps


def _sampled(trail: Trail, piece: Slice) -> Shares:
    """A rank of release 0.2.0 times only some steps on its GPU. This is their mean."""
    table, seconds = trail.table, {}
    rows = range(table.row_at(piece.start), table.row_at(piece.end) + 1)
    for phase in () if trail.has_device else trail.by_phase(catalog.DEVICE_PHASE):
        values = [table.get((catalog.DEVICE_PHASE, phase), row) for row in rows]
        if measured := [value for value in values if value is not None]:
            seconds[phase] = fmean(measured)
    return seconds


def _on_device(host: Shares, device: Shares) -> Shares:
    """The host runs ahead of a GPU, so its phases count only for the time that the GPU idles."""
    idle = max(1 - sum(device.values()), 0.0)
    shares = {COMMUNICATION: 0.0, **device}
    for phase in [phase for phase in host if phase not in (*shares, "other")]:
        shares[phase] = min(host[phase], idle)
        idle -= shares[phase]
    return {**shares, "other": idle}
