"""A rank's facts as metrics, for the alert rules. `cluster/prometheus.py` reads them back."""

from collections.abc import Iterable, Iterator

from trainstat import catalog as c
from trainstat.diagnosis import facts
from trainstat.diagnosis.crash import was_stopped
from trainstat.diagnosis.hang import DONE_ALONE
from trainstat.diagnosis.job import QUIET_SECONDS
from trainstat.diagnosis.trail import Trail
from trainstat.model.facts import STALL_SECONDS, Facts, Work
from trainstat.model.finding import Finding
from trainstat.model.snapshot import Series, Snapshot
from trainstat.runtime import threads

TIMED_OUT = "timed_out"  # the stance of a wait in which the rank failed
_NOTABLE = 0.05  # of its own work, that a rank waits for a core


def of_rank(run: str, rank: Facts, now: float) -> Iterator[Series]:
    """A healthy rank has few. Most are there only while something is amiss."""
    for metric, labels, value in _of_rank(rank, max(now - rank.heartbeat, 0.0)):
        given = {key: text for key, text in labels.items() if text}
        yield metric, {"run": run, "rank": rank.rank, **given}, float(value)


def of_findings(findings: Iterable[Finding], ranks: Iterable[str]) -> Iterator[Series]:
    """One that names the whole run is against every rank, unless its culprit is just unknown."""
    known, distinct = {*ranks}, {}
    for each in findings:
        against = each.ranks or (() if each.lacks_culprit else known)
        for rank in known.intersection(against):
            labels = {"run": each.run, "rank": rank, "cause": each.cause}
            labels |= {k: v for k, v in (("reason", each.reason), ("phase", each.phase)) if v}
            distinct[tuple(labels.items())] = labels
    return ((c.FINDING, labels, 1.0) for labels in distinct.values())


class OwnFacts:
    """For a rank that no server follows. Give it a snapshot every few seconds, if possible."""

    def __init__(self) -> None:
        self._trail: Trail | None = None
        self._lock = threads.Lock()

    def add(self, snapshot: Snapshot) -> Trail:
        with self._lock:
            if self._trail and self._trail.latest.identity == snapshot.identity:
                if snapshot.heartbeat > self._trail.latest.heartbeat - 1:  # else it was overtaken
                    self._trail.add(snapshot)
            else:
                self._trail = Trail(snapshot)
            return self._trail

    def series(self, snapshot: Snapshot) -> list[Series]:
        """The snapshot's own, and those of its facts."""
        trail = self.add(snapshot)
        with self._lock:
            known = of_rank(snapshot.identity.run, facts.of(trail), snapshot.heartbeat)
        return [*snapshot.series(), *known]


_Sample = tuple[c.Metric, dict[str, str | None], float]


def _of_rank(rank: Facts, silence: float) -> Iterator[_Sample]:
    yield c.SILENCE, {}, silence
    if rank.failed_in:
        yield c.RANK_EXIT_PHASE, {"phase": rank.failed_in}, 1
    for reason in filter(None, (rank.how.why, "throttled" * rank.is_throttled)):
        yield c.REASON, {"reason": reason}, 1
    if silence >= QUIET_SECONDS and not rank.ending:
        yield c.PATIENCE, {"case": "silent"}, rank.silence
    timed_out = None if rank.how.by_peer else rank.fatal_wait
    stall = timed_out or rank.standing
    # A rank that is stopped may be the one for which another has timed out.
    is_of_note = not rank.ending or timed_out or was_stopped(rank.how)
    is_alone = stall.phase in DONE_ALONE and not rank.ending
    if is_of_note and (stall.seconds >= STALL_SECONDS or is_alone):
        stance, device = TIMED_OUT if timed_out else stall.stance, "busy" * stall.on_device
        labels = {"phase": stall.phase, "stance": stance, "device": device, "place": stall.place}
        yield c.STALL, labels, stall.seconds
        for case in rank.patience.__struct_fields__:
            yield c.PATIENCE, {"case": case}, getattr(rank.patience, case)
    if rank.work:
        yield from _of_work(rank.work, rank.loop)
    for each in rank.symptoms:
        if each.is_sure or each.cause != "memory_leak":  # any rank's memory rises now and then
            sure = "true" if each.is_sure else "false"
            labels = {"cause": each.cause, "name": each.name, "key": each.key, "sure": sure}
            yield c.SYMPTOM, labels, each.value
            yield c.SYMPTOM_SECONDS, labels, each.seconds or max(rank.heartbeat - each.since, 0.0)
            if each.usual:
                yield c.SYMPTOM_USUAL, labels, each.usual


def _of_work(work: Work, loop: str | None) -> Iterator[_Sample]:
    yield c.WORK_MARGIN, {"name": loop}, work.margin
    yield c.OWN_WORK, {"name": loop, "of": "usual"}, work.own
    yield c.OWN_WORK, {"name": loop, "of": "least"}, work.least
    yield c.OWN_WORK, {"name": loop, "of": "high"}, work.high
    if work.queued >= _NOTABLE * work.own:
        yield c.OWN_WORK, {"name": loop, "of": "queued"}, work.queued
    for metric, phases in (
        (c.WORK, {"communication": 0.0, **work.phases}),
        (c.BEST_WORK, work.best),
    ):
        for phase, seconds in (phases or {}).items():
            yield metric, {"name": loop, "phase": phase}, seconds
