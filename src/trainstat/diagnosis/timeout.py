"""A rank that fails by its process group's timeout. The culprit is the one that it waited for."""

from trainstat.diagnosis import shards, words
from trainstat.diagnosis.job import QUIET_SECONDS, Job
from trainstat.diagnosis.trail import STEPS, Stall, Trail
from trainstat.model.finding import Finding

_ADVICE = "Mend what held it up, or raise the process group's timeout."


def explain(job: Job, failed: Trail) -> Finding | None:
    """None unless `failed` timed out, and it can be told for whom it waited."""
    if (wait := fatal_wait(failed)) is None:
        return None
    others = [t for t in job.trails if t is not failed and (t.is_running or t.ended >= wait.until)]
    then = f"and then {words.ending(failed.ending)}."
    result = f"Rank {failed.rank} waited for it, {then}"
    blamed = []
    for trail in others:
        if (stall := trail.last_stall) and _overlap(stall, wait):
            long = words.duration(stall.until - stall.since)
            said = f"Rank {trail.rank} made no progress for {long}{words.stands(stall.activity)}."
            phase = stall.activity.phase
            blamed.append(
                job.finding("hang", trail, stall.since, said, result, _ADVICE, phase=phase)
            )
        elif (heard := trail.last_running.heartbeat) < wait.until - QUIET_SECONDS:
            said = f"Rank {trail.rank} stopped reporting."
            blamed.append(job.finding("silent", trail, heard, said, result, _ADVICE))
    if blamed:
        return blamed[0] if len(blamed) == 1 else None
    if not all(t.last_wait and _overlap(t.last_wait, wait) for t in others):
        return None
    if (uneven := shards.explain(job, wait.since, wait.until - wait.since)) or job.is_whole:
        return uneven
    said = f"Rank {failed.rank} waited for {words.duration(wait.until - wait.since)}, {then}"
    return job.finding("hang", None, wait.since, said, "The culprit was on another node.")


def fatal_wait(failed: Trail) -> Stall | None:
    """The wait in which the rank failed. It may have cleaned up for long since."""
    wait, trace = failed.last_wait, failed.latest.traceback
    # The step in which it failed is counted when the exception leaves the loop.
    if wait is None or (failed.table.get(STEPS) or 0.0) > wait.steps + 1:
        return None
    if trace and wait.activity.stack and wait.activity.stack.frames:
        return wait if wait.activity.stack.frames[-1] in trace.frames else None
    # NCCL's watchdog aborts the process, which leaves no traceback.
    gave_up = failed.ending.reason == "exception" or failed.ending.detail == "SIGABRT"
    return wait if gave_up and wait.until == failed.last_running.heartbeat else None


def _overlap(stall: Stall, wait: Stall) -> bool:
    """Whether `stall` was going on when `wait` ended, give or take a few snapshots."""
    return stall.since < wait.until < stall.until + QUIET_SECONDS / 2
