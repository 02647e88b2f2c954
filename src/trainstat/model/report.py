"""One machine's part of a job: what `/report.json` and a file of a record hold."""

import msgspec
from msgspec import Struct

from trainstat.model.facts import Facts
from trainstat.model.status import Run

VERSION = 1  # fields may be added within a version, but none is removed or changes its meaning
SUFFIX = ".report.json"  # of its files


class Moment(Struct, frozen=True):
    time: float
    ranks: tuple[Facts, ...]


class Part(Struct, frozen=True):
    """Those ranks of one attempt at a run that the machine has."""

    run: Run
    latest: Moment
    before_end: Moment | None = None  # when all of them last ran


class Report(Struct, frozen=True):
    version: int
    time: float  # by the clock of all its other times
    parts: tuple[Part, ...]


class _Versioned(Struct):
    version: int


def decode(data: bytes) -> Report:
    """Raises ValueError, which says why."""
    try:
        if msgspec.json.decode(data, type=_Versioned).version == VERSION:
            return msgspec.json.decode(data, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a report of trainstat's ({error})") from None
    raise ValueError("its format is newer. Upgrade trainstat here")
