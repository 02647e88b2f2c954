"""The first rank to fail. Its peers fail because of it, and a job that was stopped has not."""

from collections.abc import Iterator

from msgspec.structs import replace

from trainstat.diagnosis import shards, timeout, words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import SET_ASIDE, STALL_SECONDS, Trail
from trainstat.model.finding import Finding

_OUTLIVED_SECONDS = 35.0  # a launcher kills within 30 s the ranks that it has asked to stop
_STOPPED_STATUSES = ("130", "143")  # as a shell reports SIGINT and SIGTERM
# What a scheduler, a shell or a closed terminal sends to a whole job.
_FROM_OUTSIDE = ("SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_TOGETHER_SECONDS = 1.0
_FROZEN_SECONDS = 20.0
_ADVICE = {
    "out_of_memory": "Use fewer loader workers or less prefetching, or ask for more memory.",
    "signal": "Check the kernel's log, and run again with PYTHONFAULTHANDLER=1.",
}


def was_stopped(trail: Trail) -> bool:
    how = trail.ending
    return how.reason == "stopped" or (
        how.reason == "exit_status" and how.detail in _STOPPED_STATUSES
    )


def was_cancelled(job: Job, first: Trail) -> bool:
    """Whether the signal that killed the first rank killed another at the same moment."""
    how = first.ending
    if how.reason != "signal" or how.detail not in _FROM_OUTSIDE:
        return False
    alike = (t for t in job.trails if (t.ending.reason, t.ending.detail) == ("signal", how.detail))
    return sum(trail.ended - first.ended <= _TOGETHER_SECONDS for trail in alike) > 1


def first_to_end(job: Job) -> Trail | None:
    """The rank whose failure or stop explains the others', if there is one."""
    ended = [trail for trail in job.trails if trail.latest.state == "died" or was_stopped(trail)]
    return min(ended, key=lambda t: (t.ending.by_peer, t.ended, was_stopped(t)), default=None)


def ending(job: Job, trail: Trail) -> str:
    """How a rank ended, in words that tell a rank which crashed from those that did not."""
    text = words.ending(trail.ending)
    if frozen := _frozen_seconds(trail):
        return f"was frozen for {words.duration(frozen)}, and then {text}"
    if not trail.ending.by_peer and (wait := timeout.fatal_wait(trail)):
        return f"waited {words.duration(wait.until - wait.since)} for another rank, and {text}"
    first = first_to_end(job) if _was_killed(trail) else None
    if first and (later := trail.ended - first.ended) > _TOGETHER_SECONDS:
        return f"outlived rank {first.rank} by {words.duration(later)}, and {text}"
    return text


def find(job: Job) -> Iterator[Finding]:
    if (first := first_to_end(job)) is None or was_cancelled(job, first):
        return
    how = first.ending
    peers = [t for t in job.trails if t.ending.by_peer or (t is not first and _was_aborted(t))]
    if was_stopped(first) and _is_still_awaited(job, first):
        said = f"Rank {first.rank} {words.ending(how)}, but the job «goes|went» on."
        advice = "Find out what stopped it, and start the job again."
        yield job.finding("crash", first, first.ended, said, words.waiting(job.running), advice)
    elif how.by_peer or was_stopped(first):
        if peers and not job.running:
            yield from _left_behind(job, min(peers, key=lambda trail: trail.ended), first)
    elif cause := timeout.explain(job, first):
        yield cause
    elif how.reason != "unknown" or _died_alone(job, first, peers):
        yield _crashed(job, first, peers)


def _crashed(job: Job, first: Trail, peers: list[Trail]) -> Finding:
    phase, evidence = _evidence(first)
    alike = [t for t in job.trails if replace(t.ending, time=first.ending.time) == first.ending]
    if first.ending.reason == "exit_status" and job.trails[1:] and alike == job.trails:
        said = f"Every rank {words.ending(first.ending)}{evidence}."
        return job.finding("crash", None, first.ended, said, "Read their output.", phase=phase)
    frozen = [trail for trail in job.trails if trail is not first and _frozen_seconds(trail)]
    advice = _ADVICE.get(first.ending.reason, "Read this rank's output first.")
    return job.finding(
        "crash",
        first,
        first.ended,
        f"Rank {first.rank} {ending(job, first)}{evidence}.",
        f"{words.ranks(peers)} failed because of it." if peers else "",
        f"{words.ranks(frozen)} did not crash, but stood frozen until killed." if frozen else "",
        "Look for what held it up." if _frozen_seconds(first) else advice,
        phase=phase,
    )


def _evidence(trail: Trail) -> tuple[str | None, str]:
    """The phase in which the rank failed, and all that is known of the place and the error."""
    how, trace, last = trail.ending, trail.latest.traceback, trail.latest.activity
    if how.reason in ("signal", "out_of_memory") and last and (last.is_final or last.stack):
        return last.phase, words.stands(last)
    if trace is None or how.reason not in ("exception", "exit_status"):
        return None, ""
    text = "" if trace.exception in (how.detail, "SystemExit") else f" after {trace.exception}"
    text += words.where(trace.phase, trace).removeprefix(",")
    message = f": {trace.message.splitlines()[0].rstrip('.')}" if trace.message else ""
    return trace.phase, text + message


def _was_aborted(trail: Trail) -> bool:
    """As NCCL's watchdog ends a rank whose collective fails, with no exception."""
    return trail.ending.detail == "SIGABRT" and timeout.fatal_wait(trail) is not None


def _was_killed(trail: Trail) -> bool:
    return (trail.ending.reason, trail.ending.detail) == ("signal", "SIGKILL")


def _frozen_seconds(trail: Trail) -> float | None:
    """Of a rank that was killed after it had long stood still, with no sign of work or waiting."""
    busy = trail.is_waiting or trail.activity.working or trail.activity.phase in SET_ASIDE
    seconds = trail.ended - trail.last_running.heartbeat + (0 if busy else trail.idle)
    is_long = seconds >= max(_FROZEN_SECONDS, 2 * (trail.step_seconds or 0))
    return seconds if _was_killed(trail) and is_long else None


def _died_alone(job: Job, first: Trail, peers: list[Trail]) -> bool:
    """For a death of unknown cause: whether the others show that the job was not just stopped."""
    unknown = [t for t in job.trails if t.latest.state == "died" and t.ending.reason == "unknown"]
    outlived = any(t.latest.heartbeat - first.ended > _OUTLIVED_SECONDS for t in job.running)
    return outlived or (bool(peers) and len(unknown) == 1)


def _is_still_awaited(job: Job, gone: Trail) -> bool:
    """Whether all the other ranks wait, long after a launcher would have ended them."""
    if gone.idle >= STALL_SECONDS:
        return False  # the job stood still before, and its hang is the finding
    waits = (min(trail.idle, trail.latest.heartbeat - gone.ended) for trail in job.running)
    return all(t.is_waiting for t in job.running) and min(waits, default=0) > _OUTLIVED_SECONDS


def _left_behind(job: Job, peer: Trail, first: Trail) -> Iterator[Finding]:
    """`peer` lost a rank, although none here has failed by itself."""
    if was_stopped(first) and (job.is_whole or first.ended <= peer.ended):
        return
    if done := [trail for trail in job.trails if trail.latest.state == "finished"]:
        early = min(done, key=lambda trail: trail.ended)
        said = f"Rank {early.rank} ended while rank {peer.rank} still needed it, which then failed."
        yield job.finding("crash", early, early.ended, said, shards.ADVICE)
    else:
        said = f"Rank {peer.rank} failed because it lost another rank."
        advice = "The culprit was on another node, or never reported: look for the first to end."
        advice = "None failed by itself, so check the network." if job.is_whole else advice
        yield job.finding("crash", None, peer.ended, said, advice)
