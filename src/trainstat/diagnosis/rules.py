"""All the rules, and which of them explains another's finding."""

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
from trainstat.model.finding import Finding


def diagnose(job: Job) -> list[Finding]:
    """The gravest first."""
    halted = [*crash.find(job), *hang.find(job), *silent.find(job)]
    findings = [*halted, *nonfinite.find(job), *no_updates.find(job)]
    if halted or job.is_ending or job.reporting != job.running:  # the rest compare live ranks
        return findings
    stragglers = [*straggler.find(job)]
    slow_loaders = {finding.rank for finding in stragglers if finding.phase == "data"}
    starved = [finding for finding in input_bound.find(job) if finding.rank not in slow_loaders]
    return [*findings, *memory_leak.find(job), *stragglers, *starved, *pool_miss_spike.find(job)]
