"""One run in the status document."""

from collections.abc import Callable, Iterable
from statistics import fmean, median

from msgspec.structs import replace

from trainstat import catalog
from trainstat.diagnosis import crash
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.pace import Counts
from trainstat.diagnosis.table import Table
from trainstat.diagnosis.trail import SET_ASIDE, STEP_SECONDS, Trail
from trainstat.model.finding import HALTING, Finding
from trainstat.model.status import Rank, Run, ShownEnding
from trainstat.outputs.status import charts, figures, names, ranks

_FORECAST_SECONDS = 600.0  # of the past, evaluations and checkpoints included
_DEVICE_LAG_SECONDS = 3.0  # by which a GPU's times can be older than their snapshot


def describe(job: Job, id: str, findings: tuple[Finding, ...], charted: Table) -> Run:
    trails = job.reporting if job.running else job.trails
    rates = _rates(trails)
    lead = max(job.trails, key=lambda trail: ranks.step(trail) or 0)
    planned = lead.value(catalog.PLANNED_STEPS, lead.counted_loop())
    is_halted = lead not in job.reporting or any(f.cause in HALTING for f in findings)
    state, end = _outcome(job)
    times, lines = charts.draw(charted)
    return Run(
        id=id,
        name=job.name,
        state=state,
        world_size=job.world_size,
        started=min(trail.started for trail in job.trails),
        end=end,
        loop=lead.loop,
        step=ranks.step(lead),
        planned_steps=planned,
        seconds_left=None if is_halted else _seconds_left(lead, planned),
        steps_per_second=_over(median, (each.get("steps") for each in rates.values())),
        samples_per_second=figures.total({t: each.get("samples") for t, each in rates.items()}),
        tokens_per_second=figures.total({t: each.get("tokens") for t, each in rates.items()}),
        loss=figures.loss(job.trails),
        phases=_phases(trails),
        goodput=_over(min, (_goodput(trail, findings) for trail in job.trails)),
        findings=findings,
        ranks=tuple(_rank(job, trail, findings) for trail in job.trails),
        chart_times=times,
        charts=lines,
    )


def _over(pick: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return pick(measured) if measured else None


def _rates(trails: list[Trail]) -> dict[Trail, Counts]:
    """Those of an ended run are all over one time, from its first step to its last."""
    paces = {trail: trail.paces[trail.loop] for trail in trails if trail.loop}
    ended = [pace for trail, pace in paces.items() if pace.made and not trail.is_running]
    seconds = max(p.end for p in ended) - min(p.start for p in ended) if ended else None
    return {trail: pace.rates(seconds) for trail, pace in paces.items()}


def _rank(job: Job, trail: Trail, findings: tuple[Finding, ...]) -> Rank:
    rank = ranks.describe(trail, findings, job.now)
    return replace(rank, end=rank.end and replace(rank.end, text=crash.ending(job, trail)))


def _outcome(job: Job) -> tuple[str, ShownEnding | None]:
    if job.running:
        return "running", None
    first = crash.first_to_end(job)
    end = ranks.end(first or max(job.trails, key=lambda trail: trail.ended))
    if first is None or end is None:
        return "finished", end
    if crash.was_stopped(first) or crash.was_cancelled(job, first):
        return "stopped", end
    who = f"rank {first.rank} " if job.trails[1:] else ""
    return "died", replace(end, text=who + crash.ending(job, first))


def _seconds_left(trail: Trail, planned: float | None) -> float | None:
    """From the pace of the job's own step count, since it last began to rise."""
    now = trail.latest.heartbeat
    column = catalog.GLOBAL_STEP, trail.counted_loop()
    points = trail.table.points(column, now - _FORECAST_SECONDS)
    # The count starts again with another fold or stage, or goes back to a checkpoint.
    falls = (index for index in range(1, len(points)) if points[index][1] < points[index - 1][1])
    points = points[max(falls, default=0) :]
    # Not from the first value: a job that resumes jumps from there to its checkpoint's step.
    moving = [(time, step) for time, step in points if step != points[0][1]]
    if planned is None or not moving or moving[-1][1] > planned:
        return None
    (began, first), (_, last) = moving[0], moving[-1]
    return names.ratio((planned - last) * (now - began), last - first) if last > first else None


def _phases(trails: list[Trail]) -> dict[str, float] | None:
    shares = [*filter(None, map(ranks.phases, trails))]
    known = {phase for each in shares for phase in each}
    return ranks.in_order(
        {phase: fmean(each.get(phase, 0.0) for each in shares) for phase in known}
    )


def _goodput(trail: Trail, findings: tuple[Finding, ...]) -> float | None:
    """A run's is its lowest: the others' steps include their wait for that rank."""
    in_steps = trail.total(catalog.STEP_DURATION, trail.loop)
    started = trail.fact(catalog.RANK_START)
    if not in_steps or started is None or trail.latest.heartbeat <= started:
        return None
    lost = (trail.total(catalog.DATA_WAIT, trail.loop) or 0.0) + trail.stalled_seconds
    life = max(trail.latest.heartbeat, trail.ended) - started
    # A step's duration may include compiling, which the phases tell apart.
    phases = trail.by_phase(catalog.PHASE_SECONDS)
    if trail.has_device:
        life = max(sum(phases.values()), life - _DEVICE_LAG_SECONDS)
    most = life - sum(phases.get(phase, 0.0) for phase in (*SET_ASIDE, "data"))
    useful, table = max(min(in_steps - lost, most), 0.0), trail.table
    if skips := [f for f in findings if f.cause == "no_updates" and f.rank in (None, trail.rank)]:
        forgotten = max(table.times[0] - skips[0].since, 0.0)
        futile = forgotten + table.increase(STEP_SECONDS, skips[0].since, table.times[-1])
        useful *= max(1 - futile / in_steps, 0.0)
    return useful / life
