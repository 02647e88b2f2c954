"""What a rank reports under each of its names."""

from collections.abc import Iterator

from trainstat import catalog as c
from trainstat.catalog import Metric
from trainstat.diagnosis.table import KEPT_SECONDS
from trainstat.diagnosis.trail import Trail
from trainstat.model.status import Gc, Loop, Pool, Scalar

RECENT_SECONDS = 30.0
POOL_SECONDS = 35.0  # so that a pool that is reported every 30 s has no gaps

# The metrics of each kind of graph pass, in the order of its fields.
OPTIMIZATION = (
    *(c.OPT_RUNS, c.OPT_FUSED, c.OPT_NODES_BEFORE, c.OPT_NODES_AFTER),
    *(c.OPT_MEMORY_BEFORE, c.OPT_MEMORY_AFTER, c.OPT_COMPUTE_REDUCTION, c.OPT_NODE_REDUCTION),
)
FREEZING = (
    *(c.FREEZE_RUNS, c.FREEZE_FOLDED, c.FREEZE_TRAINING_OPS, c.FREEZE_DEAD_NODES),
    *(c.FREEZE_NODES_BEFORE, c.FREEZE_NODES_AFTER, c.FREEZE_SAVINGS, c.FREEZE_NODE_REDUCTION),
)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def recent(trail: Trail, seconds: float = RECENT_SECONDS) -> tuple[float, float]:
    """From when to when the recent past lasted."""
    end = trail.latest.heartbeat
    return max(end - max(seconds, 3 * (trail.step_seconds or 0)), trail.table.times[0]), end


def rate(
    trail: Trail, key: tuple[Metric, str | None], seconds: float = RECENT_SECONDS
) -> float | None:
    start, end = recent(trail, seconds)
    if trail.table.get(key) is None or end - start < 1:
        return None
    return trail.table.increase(key, start, end) / (end - start)


def loop(trail: Trail, name: str, *, live: bool) -> Loop:
    """Without `live`, rates are over all of its steps."""
    steps, seconds = trail.value(c.STEP_DURATION, name), trail.total(c.STEP_DURATION, name)
    samples, active = trail.value(c.SAMPLES, name), trail.value(c.ACTIVE, name)
    rates, mean = trail.paces[name].rates(), trail.value(c.MEAN_BATCH, name)
    waited = ratio(trail.total(c.DATA_WAIT, name), seconds)
    if live and (in_steps := rate(trail, (c.STEP_DURATION, name))):
        waited = ratio(rate(trail, (c.DATA_WAIT, name)), in_steps)
        mean = trail.step_seconds if trail.has_device and name == trail.loop else mean
    elif not live and seconds:
        on_device = trail.value(c.ON_DEVICE[c.STEP_DURATION], name)
        mean = ratio(seconds, on_device) or trail.paces[name].mean_step
    return Loop(
        name=name,
        active=None if active is None else bool(active),
        steps=steps,
        samples=samples,
        epochs=trail.value(c.EPOCH_DURATION, name),
        steps_per_second=rates.get("steps"),
        samples_per_second=rates.get("samples"),
        tokens_per_second=rates.get("tokens"),
        step_seconds=mean,
        data_wait_share=None if waited is None else min(waited, 1.0),
        global_step=trail.value(c.GLOBAL_STEP, name),
        planned_steps=trail.value(c.PLANNED_STEPS, name),
    )


def loops(trail: Trail) -> tuple[Loop, ...]:
    names = sorted(trail.loops(), key=lambda name: (name != trail.loop, name))
    return tuple(loop(trail, name, live=trail.is_running) for name in names)


def scalars(trail: Trail) -> tuple[Scalar, ...]:
    values, counts = (trail.labelled(metric, "name", "key") for metric in (c.SCALAR, c.NONFINITE))
    return tuple(
        Scalar(name, key, values.get((name, key)), counts.get((name, key), 0.0))
        for name, key in sorted({*values, *counts})
    )


def requests(trail: Trail, pool: str, seconds: float) -> tuple[float, float]:
    """The hits and all requests that were reported in the last so many seconds."""
    table, end = trail.table, trail.latest.heartbeat
    start = table.times[table.row_at(end - seconds)]
    hits, misses = (table.increase((m, pool), start, end) for m in (c.POOL_HITS, c.POOL_MISSES))
    return hits, hits + misses


def pools(trail: Trail) -> Iterator[Pool]:
    rest = (c.POOL_MEMORY, c.POOL_PEAK_MEMORY, c.POOL_RETRIES, c.POOL_OOMS)
    for name, (hits, misses, *others) in having(trail, c.POOL_HITS, c.POOL_MISSES, *rest):
        share = None if misses is None else ratio(hits, (hits or 0) + misses)
        latest = None
        if trail.table.get((c.POOL_MISSES, name)) is not None:
            shares = (ratio(*requests(trail, name, s)) for s in (POOL_SECONDS, 300, KEPT_SECONDS))
            latest = next((each for each in shares if each is not None), share)
        yield Pool(name, hits, misses, share, latest, *others)


def collections(trail: Trail) -> Iterator[Gc]:
    metrics = (c.GC_CYCLES, c.GC_COLLECTED, c.GC_FREED, c.GC_PAUSE, c.GC_TENSORS, c.GC_RATIO)
    for name, (cycles, collected, freed, _, tensors, share) in having(trail, *metrics):
        yield Gc(name, cycles, collected, freed, trail.total(c.GC_PAUSE, name), tensors, share)


def having(trail: Trail, *metrics: Metric) -> Iterator[tuple[str, list[float | None]]]:
    """The names that have any of these metrics, each with their values in this order."""
    for name, values in sorted(trail.latest.values.items()):
        if any(metric.name in values for metric in metrics):
            yield name, [trail.value(metric, name) for metric in metrics]
