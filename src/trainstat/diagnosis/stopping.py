"""Whether a finding is grounds to end a job. A wrong stop is far worse than a late one."""

from msgspec.structs import replace

from trainstat.diagnosis.hang import DONE_ALONE
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.nonfinite import is_loss
from trainstat.diagnosis.trail import IN_A_STEP
from trainstat.model.facts import BLOCKED, STALL_SECONDS, Facts
from trainstat.model.finding import HALTING, Finding
from trainstat.model.status import Run

# As long as the alerts wait where they can name no culprit, and for a rank that is silent.
_STALLED_SECONDS, _SILENT_SECONDS = 600.0, 180.0


def is_warranted(run: Run, job: Job, finding: Finding, resumed: float = 0.0) -> bool:
    """A hang is, once `TrainstatRankHung` or `TrainstatTrainingStalled` would page for it.

    Time before the job was `resumed` from a suspension does not count.
    """
    if finding.cause == "crash":
        return True
    if finding.cause == "nonfinite":  # that finding outlasts a single bad loss
        losses = (x for rank in run.ranks if not rank.end for x in rank.scalars if is_loss(x.key))
        return any(loss.value is None for loss in losses)
    if finding.cause not in HALTING or not job.running:
        return bool(job.running)
    job = Job(job.name, (_since(rank, resumed) for rank in job.ranks), job.now)
    if any(rank.standing.phase in DONE_ALONE for rank in job.running):
        return False
    if any(rank.fatal_wait and rank.how.reason != "stopped" for rank in job.ranks):
        return True  # a rank has timed out, so the job cannot go on
    if finding.cause == "silent":
        return job.now - max(finding.since, resumed) >= _SILENT_SECONDS
    culprits = [rank for rank in job.reporting if rank.rank in finding.ranks]
    return _is_awaited(job, culprits) or _has_stalled(job, culprits)


def _since(rank: Facts, time: float) -> Facts:
    return replace(rank, standing=replace(rank.standing, since=max(rank.standing.since, time)))


def _is_awaited(job: Job, culprits: list[Facts]) -> bool:
    others = set(job.reporting).difference(culprits)
    are_overdue = all(r.idle >= r.patience.page and r.standing.stance != BLOCKED for r in culprits)
    waits = any(rank.is_waiting and rank.idle >= STALL_SECONDS for rank in others)
    return bool(culprits) and are_overdue and waits


def _has_stalled(job: Job, culprits: list[Facts]) -> bool:
    def is_stuck(rank: Facts) -> bool:
        patience = rank.patience.awaited if rank.is_waiting else rank.patience.page
        return rank.idle >= max(_STALLED_SECONDS, patience)

    ranks = job.running
    if not all(is_stuck(rank) for rank in culprits or ranks):
        return False
    if job.is_whole and ranks[1:]:
        return any(rank.in_loop for rank in ranks) and all(r.idle >= STALL_SECONDS for r in ranks)
    # Between steps, a lone process may be a notebook, and others may wait for a rank not seen here.
    stand = (rank for rank in culprits or ranks if not rank.is_waiting)
    return any(rank.in_loop and rank.standing.phase in IN_A_STEP for rank in stand)
