"""The first rank to fail. Its peers fail because of it, and a job that was stopped has not."""

from collections.abc import Iterator

from trainstat.diagnosis import shards, timeout, words
from trainstat.diagnosis.job import Job
from trainstat.model.ending import Ending
from trainstat.model.facts import STALL_SECONDS, Facts
from trainstat.model.finding import Finding
from trainstat.model.reasons import NEXT_STEPS

_OUTLIVED_SECONDS = 35.0  # a launcher kills within 30 s the ranks that it has asked to stop
_STOPPED_STATUSES = ("130", "143")  # as a shell reports SIGINT and SIGTERM
# What a scheduler, a shell or a closed terminal sends to a whole job.
FROM_OUTSIDE = ("SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
TOGETHER_SECONDS = 2.0  # in which that reaches a second rank
DOUBT_SECONDS = 5.0  # by which the ages from two machines can be off, if one answers late
_AFTER_SIGNAL = "Check the kernel's log, and run again with PYTHONFAULTHANDLER=1."


def was_stopped(how: Ending) -> bool:
    return how.reason == "stopped" or (
        how.reason == "exit_status" and how.detail in _STOPPED_STATUSES
    )


def was_cancelled(job: Job, first: Facts) -> bool:
    """Whether the signal that killed the first rank killed another at the same moment."""
    how = first.how
    if how.reason != "signal" or how.detail not in FROM_OUTSIDE:
        return False
    alike = (r for r in job.ranks if (r.how.reason, r.how.detail) == ("signal", how.detail))
    return sum(rank.ended - first.ended <= TOGETHER_SECONDS for rank in alike) > 1


def first_to_end(job: Job) -> Facts | None:
    """The rank whose failure or stop explains the others', if there is one."""
    ended = [rank for rank in job.ranks if rank.how.state == "died" or was_stopped(rank.how)]
    doubt = DOUBT_SECONDS if len({(rank.host, rank.machine) for rank in ended}) > 1 else 0.0

    def order(rank: Facts) -> tuple[bool, float, bool]:
        stopped = was_stopped(rank.how)
        return rank.how.by_peer, rank.ended + doubt * stopped, stopped

    return min(ended, key=order, default=None)


def ending(rank: Facts, first: Facts | None) -> str:
    """How a rank ended, in words that tell a rank which crashed from those that did not."""
    text = words.ending(rank.how)
    if rank.frozen:
        return f"was frozen for {words.duration(rank.frozen)}, and then {text}"
    if rank.fatal_wait and not rank.how.by_peer:
        return f"waited {words.duration(rank.fatal_wait.seconds)} for another rank, and {text}"
    was_killed = (rank.how.reason, rank.how.detail) == ("signal", "SIGKILL")
    if first and was_killed and (later := rank.ended - first.ended) > TOGETHER_SECONDS:
        return f"outlived rank {first.rank} by {words.duration(later)}, and {text}"
    return text


def find(job: Job) -> Iterator[Finding]:
    if (first := first_to_end(job)) is None or was_cancelled(job, first):
        return
    how = first.how
    peers = [r for r in job.ranks if r.how.by_peer or (r is not first and _was_aborted(r))]
    if was_stopped(how) and _is_still_awaited(job, first):
        said = f"Rank {first.rank} {words.ending(how)}, but the job «goes|went» on."
        advice = "Find out what stopped it, and start the job again."
        yield job.finding("crash", [first], first.ended, said, words.waiting(job.running), advice)
    elif how.by_peer or was_stopped(how):
        if peers and not job.running:
            yield from _left_behind(job, min(peers, key=lambda rank: rank.ended), first)
    elif how.why != "gpu_fault" and (cause := timeout.explain(job, first)):
        yield cause
    elif how.reason != "unknown" or _died_alone(job, first, peers):
        yield _crashed(job, first, peers)


def _crashed(job: Job, first: Facts, peers: list[Facts]) -> Finding:
    how, phase = first.how, first.failed_in
    alike = all((r.how.reason, r.how.detail) == (how.reason, how.detail) for r in job.ranks)
    step = NEXT_STEPS.get(how.why or "")
    if how.reason == "exit_status" and job.ranks[1:] and alike and how.why != "gpu_fault":
        culprits = job.blame(job.ranks)[0]
        said = f"{culprits.who} {words.ending(how)}{first.evidence}."
        told = said, how.proof, step or "Read their output."
        return job.finding("crash", culprits.ranks, first.ended, *told, phase=phase, reason=how.why)
    frozen = [rank for rank in job.ranks if rank is not first and rank.frozen]
    advice = _AFTER_SIGNAL if how.reason == "signal" else "Read this rank's output first."
    return job.finding(
        "crash",
        [first],
        first.ended,
        f"Rank {first.rank} {ending(first, first)}{first.evidence}.",
        how.proof,
        f"{words.ranks(peers)} failed because of it." if peers else "",
        f"{words.ranks(frozen)} did not crash, but stood frozen until killed." if frozen else "",
        step or ("Look for what held it up." if first.frozen else advice),
        phase=phase,
        reason=how.why,
    )


def _was_aborted(rank: Facts) -> bool:
    """As NCCL's watchdog ends a rank whose collective fails, with no exception."""
    return rank.how.detail == "SIGABRT" and rank.fatal_wait is not None


def _died_alone(job: Job, first: Facts, peers: list[Facts]) -> bool:
    """For a death of unknown cause: whether the others show that the job was not just stopped."""
    unknown = [r for r in job.ranks if r.how.state == "died" and r.how.reason == "unknown"]
    outlived = any(rank.heartbeat - first.ended > _OUTLIVED_SECONDS for rank in job.running)
    return outlived or (bool(peers) and len(unknown) == 1)


def _is_still_awaited(job: Job, gone: Facts) -> bool:
    """Whether all the other ranks wait, long after a launcher would have ended them."""
    if gone.idle >= STALL_SECONDS:
        return False  # the job stood still before, and its hang is the finding
    waits = (min(rank.idle, rank.heartbeat - gone.ended) for rank in job.running)
    return all(r.is_waiting for r in job.running) and min(waits, default=0) > _OUTLIVED_SECONDS


def _left_behind(job: Job, peer: Facts, first: Facts) -> Iterator[Finding]:
    """`peer` lost a rank, although none here has failed by itself."""
    if was_stopped(first.how) and (job.is_whole or first.ended <= peer.ended):
        return
    if done := [rank for rank in job.ranks if rank.how.state == "finished"]:
        early = min(done, key=lambda rank: rank.ended)
        said = f"Rank {early.rank} ended while rank {peer.rank} still needed it, which then failed."
        yield job.finding("crash", [early], early.ended, said, shards.ADVICE)
    else:
        said = f"Rank {peer.rank} failed because it lost another rank."
        advice = "The culprit was on another node, or never reported: look for the first to end."
        reason = "network" if job.is_whole and all(r.how.by_peer for r in job.ranks) else None
        advice = f"None failed by itself. {NEXT_STEPS['network']}" if job.is_whole else advice
        yield job.finding("crash", (), peer.ended, said, advice, reason=reason)
