"""What one rank's history says. That is all the judge needs, wherever the rank is.

Times are Unix times by the clock of whoever worked them out, until they are `shifted`.
"""

from msgspec import Struct
from msgspec.structs import replace

from trainstat.model.ending import Ending
from trainstat.model.snapshot import Call

NEVER = 1e9  # seconds
STALL_SECONDS = 10.0  # without progress

# A rank's stance: whether it waits for another.
OWN = "own"  # it does not
BLOCKED = "blocked"  # in a collective
PENDING = "pending"  # perhaps: it has a collective pending, but stands elsewhere
UNSEEN = "unseen"  # perhaps: its GPU may be in a collective, for all that can be seen


class Stall(Struct, frozen=True, omit_defaults=True):
    """A time without progress, however short."""

    since: float
    until: float  # the last snapshot that showed it
    phase: str | None = None
    stance: str = OWN
    on_device: bool = False  # its GPU is busy, so the phase is the GPU's and the stack says nothing
    place: str = ""  # such as `model.py:88`
    stack: str = ""  # the same for ranks that stand in the same calls

    @property
    def seconds(self) -> float:
        return self.until - self.since


class Patience(Struct, frozen=True):
    """For how many seconds the rank may go without progress."""

    awaited: float = NEVER  # if it waits, or others wait for it
    alone: float = NEVER
    page: float = NEVER  # before an alert names it


class Work(Struct, frozen=True, omit_defaults=True):
    """The seconds that a step has taken of late."""

    since: float
    phases: dict[str, float]  # without evaluation, checkpoints and compiling
    least: float  # of its own work, in the stretch that had least
    high: float  # in the one that had second most, so that luck makes no rank a quick peer
    margin: float  # by which its own work must outlast its peers' to make it a straggler
    best: dict[str, float] | None = None  # for a pipeline's stage: when its steps were quickest
    queued: float = 0.0  # of its own work, that it waits for a core

    @property
    def waits(self) -> float:
        return self.phases.get("communication", 0.0)

    @property
    def own(self) -> float:
        return sum(self.phases.values()) - self.waits


class Symptom(Struct, frozen=True, omit_defaults=True):
    """What is wrong with a rank whatever its peers do. The cause says what the numbers are."""

    cause: str
    since: float
    value: float
    name: str | None = None  # of the pool or loop
    key: str | None = None  # of the logged value
    usual: float = 0.0
    is_sure: bool = True  # else it only shows that the rank is like one that is
    seconds: float = 0.0  # for which it was seen, if not all the time since


class Costs(Struct, frozen=True, omit_defaults=True):
    """Where the rank's time went from its first step to its latest, as shares of that time."""

    seconds: float
    phases: dict[str, float]
    saves: int = 0  # how often it was seen to save
    compiles: int = 0  # likewise, but 0 unless one function is compiled again and again
    workers: int | None = None  # of its loader
    pauses: float = 0.0  # of Python's collector
    long_pauses: float = 0.0  # at most so much of that was in pauses of over 10 ms
    transfers: float | None = None  # the part of `communication` that even its luckiest steps have
    uneven: float = 0.0  # the part that comes with batches smaller than its peers'


class Facts(Struct, frozen=True, eq=False, omit_defaults=True):
    rank: str
    host: str
    heartbeat: float
    standing: Stall  # as it was last seen running
    patience: Patience = Patience()
    silence: float = NEVER  # the seconds for which it may send nothing
    machine: str = ""  # tells apart machines that have one host name
    world_size: int | None = None
    node_ranks: int | None = None  # how many its launcher has started on its machine
    pipelined: bool = False
    loop: str | None = None  # the name of the main one, which the next four describe
    in_loop: bool | None = None
    steps: float | None = None
    epochs: float | None = None
    step_seconds: float | None = None
    sequence: float | None = None  # of its collectives, if it states no phases
    memory: float | None = None
    memory_limit: float | None = None
    work: Work | None = None
    symptoms: tuple[Symptom, ...] = ()
    last_wait: Stall | None = None  # the latest long stall in which it may have waited
    last_stall: Stall | None = None  # the latest in which it did not
    collectives: dict[str, tuple[Call, ...]] = {}  # the latest, by group, as of `last_wait`
    costs: Costs | None = None
    gpu: str = ""  # a sentence with what the driver has lately said of its GPU
    is_throttled: bool = False  # its GPU's clock is held down
    # The rest is for a rank that has ended.
    ending: Ending | None = None
    fatal_wait: Stall | None = None  # in which it timed out
    frozen: float | None = None  # the seconds for which it stood still before it was killed
    failed_in: str | None = None  # a phase
    evidence: str = ""  # the place and the error, as the end of a sentence

    @property
    def idle(self) -> float:
        return self.standing.seconds

    @property
    def is_waiting(self) -> bool:
        return self.standing.stance != OWN

    @property
    def ended(self) -> float:
        """When it ended or began to fail, or else its last sign of life."""
        return (self.ending and self.ending.time) or self.heartbeat

    @property
    def how(self) -> Ending:
        return self.ending or Ending("running", "unknown")

    def symptom(self, cause: str, *, sure: bool = True) -> Symptom | None:
        return next((s for s in self.symptoms if s.cause == cause and s.is_sure >= sure), None)


def shifted(facts: Facts, by: float) -> Facts:
    """By a clock that is so many seconds ahead."""

    def later(stall: Stall | None) -> Stall | None:
        return stall and replace(stall, since=stall.since + by, until=stall.until + by)

    return replace(
        facts,
        heartbeat=facts.heartbeat + by,
        standing=later(facts.standing),
        work=facts.work and replace(facts.work, since=facts.work.since + by),
        symptoms=tuple(replace(each, since=each.since + by) for each in facts.symptoms),
        last_wait=later(facts.last_wait),
        last_stall=later(facts.last_stall),
        ending=facts.ending and replace(facts.ending, time=facts.ended + by),
        fatal_wait=later(facts.fatal_wait),
    )
