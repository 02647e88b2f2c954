"""What `trainstat run --summary` writes."""

from msgspec import Struct

from trainstat.model.finding import Advice, Finding
from trainstat.model.status import Goodput, Run

VERSION = 1  # fields may be added within a version, but none is removed or changes its meaning


class Summary(Struct, frozen=True):
    version: int
    release: str
    status: int  # the command's; a negative one is the signal that killed it
    started: float  # Unix time
    seconds: float
    findings: tuple[Finding, ...]  # those that the runs ended with
    cleared: tuple[Finding, ...]  # those that came and went: the latest of each cause and rank
    runs: tuple[Run, ...]  # in the order of their starts; a restart is a run of its own
    advice: tuple[Advice, ...] = ()  # that of all its runs
    goodput: tuple[Goodput, ...] = ()  # of each name; with a record, over earlier commands too
