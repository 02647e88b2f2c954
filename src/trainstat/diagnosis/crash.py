"""The first rank to fail. Its peers fail because of it, and a job that was stopped has not."""

from collections.abc import Iterator

from trainstat.diagnosis import timeout, words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import STALL_SECONDS, Trail
from trainstat.model.finding import Finding

_OUTLIVED_SECONDS = 35.0  # a launcher kills within 30 s the ranks that it has asked to stop
_STOPPED_STATUSES = ("130", "143")  # as a shell reports SIGINT and SIGTERM
# What a scheduler, a shell or a closed terminal sends to a whole job.
_FROM_OUTSIDE = ("SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_TOGETHER_SECONDS = 1.0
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


def find(job: Job) -> Iterator[Finding]:
    if (first := first_to_end(job)) is None or was_cancelled(job, first):
        return
    how = first.ending
    peers = [trail for trail in job.trails if trail.ending.by_peer]
    if was_stopped(first) and _is_still_awaited(job, first):
        yield job.finding(
            "crash",
            first,
            first.ended,
            f"Rank {first.rank} {words.ending(how)}, but the job goes on.",
            words.waiting(job.running),
            "Find out what stopped it, and start the job again.",
        )
    elif how.by_peer or was_stopped(first):
        if peers and not job.running:
            yield from _left_behind(job, min(peers, key=lambda trail: trail.ended), first)
    elif cause := timeout.explain(job, first):
        yield cause
    elif how.reason != "unknown" or _died_alone(job, first, peers):
        others = words.ranks([trail.rank for trail in peers]) if peers else ""
        yield job.finding(
            "crash",
            first,
            first.ended,
            f"Rank {first.rank} {words.ending(how)}{_evidence(first)}.",
            others and f"{others} failed because of it.",
            _ADVICE.get(how.reason, "Read this rank's output first."),
        )


def _evidence(trail: Trail) -> str:
    trace = trail.latest.traceback
    if trace is None or trail.ending.reason not in ("exception", "exit_status"):
        return ""
    behind = trace.exception not in (trail.ending.detail, "SystemExit")
    text = f" after {trace.exception}" if behind else ""
    text += f" at {trace.place()}" if trace.frames else ""
    return text + (f": {trace.message.splitlines()[0][:200].rstrip('.')}" if trace.message else "")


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
        yield job.finding(
            "crash", early, early.ended, said, "Give every rank the same number of steps."
        )
    else:
        said = f"Rank {peer.rank} failed because it lost another rank."
        advice = "The culprit is on another node, or never reported: look for the first to end."
        advice = "None failed by itself, so check the network." if job.is_whole else advice
        yield job.finding("crash", None, peer.ended, said, advice)
