"""From the facts of a run's ranks to its findings, in time that is linear in the ranks."""

from collections.abc import Iterable

from trainstat.diagnosis import (
    crash,
    hang,
    input_bound,
    memory_leak,
    no_updates,
    nonfinite,
    pool_miss_spike,
    silent,
    straggler,
)
from trainstat.diagnosis.job import Job
from trainstat.model.finding import HALTING, Finding


def judge(job: Job) -> list[Finding]:
    """The gravest first."""
    halted = [*crash.find(job), *hang.find(job), *silent.find(job)]
    findings = [*halted, *nonfinite.find(job), *no_updates.find(job)]
    if halted or not job.is_intact:
        return findings  # the rest compare live ranks
    stragglers = [*straggler.find(job)]
    slow_loaders = {rank for each in stragglers if each.phase == "data" for rank in each.ranks}
    starved = [each for each in input_bound.find(job) if slow_loaders.isdisjoint(each.ranks)]
    return [*findings, *memory_leak.find(job), *stragglers, *starved, *pool_miss_spike.find(job)]


def kept(job: Job, found: Iterable[Finding], earlier: Iterable[Finding]) -> list[Finding]:
    """The judge cannot tell much of a run that goes down, so that keeps its earlier findings.

    But a crash is no longer found only when a later report has shown another rank to be first, and
    a run whose ranks have all completed has come out of any hang.
    """
    completed = job.ranks and all(rank.how.reason == "completed" for rank in job.ranks)
    over, kinds = ("crash", *HALTING) if completed else ("crash",), {*map(kind, found)}
    return [each for each in earlier if each.cause not in over and kind(each) not in kinds]


def kind(finding: Finding) -> tuple[object, ...]:
    """The same for one fault at different times."""
    return finding.cause, finding.ranks, finding.name
