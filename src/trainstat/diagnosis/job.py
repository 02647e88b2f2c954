"""What every rule is given: the histories of one run's ranks on this node."""

from msgspec import Struct

from trainstat.diagnosis.trail import Trail
from trainstat.model.finding import Cause, Finding

QUIET_SECONDS = 10.0  # without a snapshot, after which a rank's last one tells nothing about now
_LAST_SECONDS = 30.0  # after a rank has finished, in which the others are expected to follow


class Job(Struct, frozen=True):
    name: str
    trails: list[Trail]  # in the order of their ranks
    now: float

    @property
    def running(self) -> list[Trail]:
        return [trail for trail in self.trails if trail.is_running]

    @property
    def reporting(self) -> list[Trail]:
        return [t for t in self.running if self.now - t.latest.heartbeat < QUIET_SECONDS]

    @property
    def is_ending(self) -> bool:
        """Whether a rank has died or has just finished, or none is left."""
        ended = [trail for trail in self.trails if not trail.is_running]
        recent = any(t.latest.state == "died" or self.now - t.ended < _LAST_SECONDS for t in ended)
        return recent or not self.running

    @property
    def world_size(self) -> int | None:
        sizes = (trail.latest.identity.world_size or "" for trail in self.trails)
        return max(
            (int(size) for size in sizes if size.isdecimal() and len(size) < 9), default=None
        )

    @property
    def is_whole(self) -> bool:
        """Whether every rank is on this node."""
        return len(self.trails) >= (self.world_size or 0)

    @property
    def step_seconds(self) -> float | None:
        return max(filter(None, (trail.step_seconds for trail in self.trails)), default=None)

    def is_everyone(self, trails: list[Trail]) -> bool:
        """Whether to speak of the run, and not of these ranks."""
        return len(trails) > 1 and set(trails) >= set(self.running or self.trails)

    def blame(self, found: list[Trail], alike: list[Trail]) -> list[tuple[Trail | None, Trail]]:
        """Each finding's culprit and evidence. If all ranks are `alike`, the run has one."""
        if self.is_everyone(alike):
            return [(None, trail) for trail in found[:1]]
        return [(trail, trail) for trail in found]

    def finding(
        self,
        cause: Cause,
        culprit: Trail | None,
        since: float,
        *sentences: str,
        phase: str | None = None,
        name: str | None = None,
        reason: str | None = None,
    ) -> Finding:
        """Write the verbs that a run's end changes as «present|past», for `words.in_tense`."""
        rank, message = culprit.rank if culprit else None, " ".join(filter(None, sentences))
        return Finding(self.name, rank, cause, phase, since, message, name, reason)
