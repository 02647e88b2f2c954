"""A rank that fails by its process group's timeout. The culprit is the one that it waited for."""

from trainstat.diagnosis import odd_one, shards, words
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
            blamed.append(_hung(job, trail, stall, result))
        elif (heard := trail.last_running.heartbeat) < wait.until - QUIET_SECONDS:
            said = f"Rank {trail.rank} stopped reporting."
            blamed.append(job.finding("silent", trail, heard, said, result, _ADVICE))
    if blamed:
        return blamed[0] if len(blamed) == 1 else None
    waits = {t: t.last_wait for t in others if t.last_wait and _overlap(t.last_wait, wait)}
    if len(waits) < len(others):
        return None
    # A host queues collectives that its GPU never reaches, so the culprit can time out too.
    waits[failed] = wait
    odd = odd_one.find({trail: each.activity for trail, each in waits.items()})
    if odd and odd_one.reason(waits[odd].activity):
        own = f"It timed out, {then}"
        return _hung(job, odd, waits[odd], own if odd is failed else result)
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


def _hung(job: Job, trail: Trail, stall: Stall, result: str) -> Finding:
    long, activity = words.duration(stall.until - stall.since), stall.activity
    said = f"Rank {trail.rank} made no progress for {long}{words.stands(activity)}."
    advice = odd_one.DEVICE_ADVICE if (reason := odd_one.reason(activity)) else _ADVICE
    return job.finding(
        "hang", trail, stall.since, said, result, advice, phase=activity.phase, reason=reason
    )


def _overlap(stall: Stall, wait: Stall) -> bool:
    """Whether `stall` was going on when `wait` ended, give or take a few snapshots."""
    return stall.since < wait.until < stall.until + QUIET_SECONDS / 2
