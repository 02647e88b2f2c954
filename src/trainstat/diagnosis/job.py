"""What the judge is given: the facts of one run's ranks, from any number of machines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from trainstat.model.facts import Facts
from trainstat.model.finding import Cause, Finding

QUIET_SECONDS = 10.0  # without a snapshot, after which a rank's last one tells nothing about now
_LAST_SECONDS = 30.0  # after a rank has finished, in which the others are expected to follow


class Culprits(Struct, frozen=True):
    ranks: Sequence[Facts]  # none if it is the whole run
    who: str  # the subject of a sentence, always singular
    seen: Facts  # the one whose evidence is told


def in_order(label: str) -> tuple[bool, int, str]:
    """Sorts ranks by their numbers."""
    return not label.isdecimal(), len(label), label


class Job:
    def __init__(self, name: str, ranks: Iterable[Facts], now: float) -> None:
        self.name, self.now = name, now
        self.ranks = sorted(ranks, key=lambda rank: in_order(rank.rank))
        self.running = [rank for rank in self.ranks if rank.ending is None]
        self.reporting = [r for r in self.running if now - r.heartbeat < QUIET_SECONDS]
        self.world_size = max(filter(None, (r.world_size for r in self.ranks)), default=None)
        self.is_whole = len(self.ranks) >= (self.world_size or 0)  # every rank is known here
        self.step_seconds = max(filter(None, (r.step_seconds for r in self.ranks)), default=0.0)
        self.machines: defaultdict[tuple[str, str], list[Facts]] = defaultdict(list)
        for rank in self.running or self.ranks:
            self.machines[rank.host, rank.machine].append(rank)

    @property
    def is_ending(self) -> bool:
        """Whether a rank has died or has just finished, or none is left."""
        ended = [rank for rank in self.ranks if rank.ending]
        recent = any(r.how.state == "died" or self.now - r.ended < _LAST_SECONDS for r in ended)
        return recent or not self.running

    @property
    def is_intact(self) -> bool:
        """Whether it is not ending, and every running rank reports."""
        return not self.is_ending and len(self.reporting) == len(self.running)

    def is_everyone(self, ranks: Iterable[Facts]) -> bool:
        known = set(ranks)
        return len(known) > 1 and known >= set(self.running or self.ranks)

    def blame(self, found: Sequence[Facts], alike: Iterable[Facts] = ()) -> list[Culprits]:
        """If all ranks are `alike`, the run has one finding. So has a machine whose ranks are."""
        guilty, similar = set(found), {*found, *alike}
        if found and self.is_everyone(similar) and (self.is_whole or len(self.machines) > 1):
            who = "Every rank" if self.is_whole else "Every rank that reports"
            return [Culprits((), who, found[0])]
        blamed = []
        for (host, _), ranks in self.machines.items():
            seen = next((rank for rank in ranks if rank in guilty), None)
            if seen and ranks[1:] and similar.issuperset(ranks):
                blamed.append(Culprits(ranks, f"Each of the {len(ranks)} ranks on {host}", seen))
                guilty.difference_update(ranks)
        return blamed + [one(rank) for rank in found if rank in guilty]

    def finding(
        self,
        cause: Cause,
        culprits: Sequence[Facts],
        since: float,
        *sentences: str,
        phase: str | None = None,
        name: str | None = None,
        reason: str | None = None,
    ) -> Finding:
        """Write the verbs that a run's end changes as «present|past», for `words.in_tense`."""
        ranks, hosts = tuple(each.rank for each in culprits), {each.host for each in culprits}
        rank, host = ranks[0] if len(ranks) == 1 else None, hosts.pop() if len(hosts) == 1 else None
        gpu = next((each.gpu for each in culprits if each.gpu), "")
        message = " ".join(filter(None, (*sentences, gpu)))
        return Finding(self.name, rank, cause, phase, since, message, name, reason, ranks, host)


def one(rank: Facts) -> Culprits:
    return Culprits([rank], f"Rank {rank.rank}", rank)
