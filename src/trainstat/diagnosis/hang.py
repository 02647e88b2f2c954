"""A rank that makes no progress. It is the one that does not wait for another."""

import re
from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from trainstat import catalog
from trainstat.diagnosis import odd_one, shards, words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import COMMUNICATION, IN_A_STEP, SET_ASIDE, STALL_SECONDS, Trail
from trainstat.model.finding import Finding

PATIENCE = 40.0
LONG_PATIENCE = 600.0  # for a rank that shows signs of work, or whose steps we have yet to see
_BUSY_CORES = 0.1
_DONE_ALONE = ("evaluation", "checkpoint", "compile")
_PROCESS_MODULES = re.compile(r"/(subprocess\.py|multiprocessing/|concurrent/futures/)")
_ADVICE = (
    "Look at what that line «waits|waited» for: a lock, a file, a loader's worker or a device."
)


def find(job: Job) -> Iterator[Finding]:
    if any(trail.latest.state == "died" for trail in job.trails):
        return
    stalled = [trail for trail in job.reporting if trail.idle >= STALL_SECONDS]
    waiters = [trail for trail in stalled if trail.is_waiting]
    if waiters and len(waiters) == len(job.running):
        if all(trail.idle >= _usual_patience(job, trail) for trail in waiters):
            yield _all_wait(job, waiters)
        return
    if any(t.activity.phase in _DONE_ALONE for t in job.reporting if t not in stalled):
        return  # the others may be waiting for it by means that we do not see, such as a file
    suspects = [trail for trail in stalled if not trail.is_waiting]
    overdue = [t for t in suspects if t.idle >= _patience(job, t, awaited=bool(waiters))]
    if overdue and job.is_everyone(suspects):
        if len(overdue) == len(suspects):
            yield _stopped(job, None, min(overdue, key=lambda trail: trail.idle), [])
    else:
        yield from (_stopped(job, trail, trail, waiters) for trail in overdue)


def _usual_patience(job: Job, trail: Trail) -> float:
    """More for signs of work, slow steps, and a phase in which the rank has twice paused."""
    activity = trail.activity
    least = LONG_PATIENCE if activity.working or activity.phase == "compile" else PATIENCE
    pauses = trail.pauses.get(activity.phase, [])
    return max(least, 2 * (job.step_seconds or 0), 1.5 * pauses[0] if pauses[1:] else 0)


def _patience(job: Job, trail: Trail, *, awaited: bool) -> float:
    """For a rank that waits for no other."""
    activity, now = trail.activity, trail.latest.heartbeat
    if activity.interactive and activity.phase not in IN_A_STEP:
        return float("inf")
    cores = trail.table.increase((catalog.RANK_CPU, None), now - 20, now) / 20
    computes = (activity.phase in SET_ASIDE or _joins_child(trail)) and cores > _BUSY_CORES
    loop = trail.counted_loop()
    planned = trail.value(catalog.PLANNED_STEPS, loop)
    is_done = planned is not None and (trail.value(catalog.GLOBAL_STEP, loop) or 0) >= planned
    # Before the first step and after the last, nothing says how long a pause should take.
    may_pause = not awaited and (job.step_seconds is None or is_done)
    usual = _usual_patience(job, trail)
    return max(usual, LONG_PATIENCE) if computes or may_pause else usual


def _joins_child(trail: Trail) -> bool:
    """Whether it waits for another process, which may be loading what it will train on."""
    stack = trail.activity.stack
    inner = takewhile(lambda frame: frame.library, reversed(stack.frames if stack else ()))
    return trail.activity.phase == "other" and any(_PROCESS_MODULES.search(f.file) for f in inner)


def _stopped(job: Job, culprit: Trail | None, seen: Trail, waiters: list[Trail]) -> Finding:
    alike = culprit or len({trail.activity.phase for trail in job.trails}) == 1
    reason = odd_one.reason(seen.activity) if alike else None
    advice = _ADVICE if alike and seen.activity.stack else "Look at the training thread's stack."
    return job.finding(
        "hang",
        culprit,
        seen.latest.heartbeat - seen.idle,
        f"{words.who(culprit)} «has made|made» no progress for {words.duration(seen.idle)}"
        f"{words.stands(seen.activity) if alike else ''}.",
        words.waiting(waiters),
        odd_one.DEVICE_ADVICE if reason else advice,
        phase=seen.activity.phase if alike else None,
        reason=reason,
    )


def _all_wait(job: Job, waiters: list[Trail]) -> Finding:
    last = min(waiters, key=lambda trail: trail.idle)
    since, long = last.latest.heartbeat - last.idle, words.duration(last.idle)
    if gone := [trail for trail in job.trails if not trail.is_running]:
        first = min(gone, key=lambda trail: trail.ended)
        said = f"Rank {first.rank} ended, and the others «have waited|waited» for {long}."
        return job.finding("hang", first, since, said, shards.ADVICE)
    odd = odd_one.find({trail: trail.activity for trail in waiters})
    if odd and odd_one.reason(odd.activity):
        return _stopped(job, odd, odd, [trail for trail in waiters if trail is not odd])
    if uneven := shards.explain(job, since, last.idle):
        return uneven
    if not job.is_whole:
        return _absent(job, waiters, since, long)
    if odd:
        others = [trail for trail in waiters if trail is not odd]
        said = (
            f"Rank {odd.rank} «has made|made» no progress for {long}{words.stands(odd.activity)}."
        )
        where = words.stands(others[0].activity)
        advice = f"They «stand|stood» elsewhere{where}: check that all make the same calls."
        phase = odd.activity.phase
        return job.finding("hang", odd, since, said, words.waiting(others), advice, phase=phase)
    where = words.stands(last.activity)
    said = f"Every rank «has waited|waited» for another for {long}; rank {last.rank}{where}."
    advice = "Compare their stacks for calls that do not match, then check the network."
    return job.finding("hang", None, since, said, advice, phase=COMMUNICATION)


def _absent(job: Job, waiters: list[Trail], since: float, long: str) -> Finding:
    """The awaited rank is not among those that report here."""
    size = job.world_size or 0
    if size != waiters[0].activity.node_ranks:
        said = f"Every rank on this node «has waited|waited» for {long}:"
        advice = "the culprit «is|was» on another node. Run `trainstat status` on the others;"
        otherwise = "if none has a finding, a rank «is|was» busy alone."
        return job.finding("hang", None, since, said, advice, otherwise)
    present = {trail.rank for trail in job.trails}
    missing = [str(rank) for rank in range(size) if str(rank) not in present]
    said = f"{words.ranks(missing)} did not join the others, who «have waited|waited» for {long}."
    advice = "Look at what comes before `init_process_group`."
    finding = job.finding("hang", None, since, said, advice, phase="startup")
    return replace(finding, rank=missing[0] if len(missing) == 1 else None)
