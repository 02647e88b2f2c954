"""A command's runs with the other machines' ranks, as far as a record has them in time."""

import math
import time
from pathlib import Path

from trainstat.cluster import record
from trainstat.cluster.merge import merge
from trainstat.cluster.record import Recorder
from trainstat.model.status import Run
from trainstat.runtime import clock

_OTHERS_SECONDS = 6.0  # for the other machines to end
_FILES_SECONDS = 2.0  # more, for the file system


def runs(recorder: Recorder, own: list[Run], *, waits: bool) -> list[Run]:
    deadline, whole = time.monotonic() + _OTHERS_SECONDS * waits, [own]

    def gather(directory: Path) -> None:
        while waits:
            found = merge(record.read(directory), clock.wall()).runs
            whole.append([_with_others(run, found) for run in own])
            if time.monotonic() >= deadline or all(run.state != "running" for run in whole[-1]):
                return
            time.sleep(1)

    recorder.finish(gather, _OTHERS_SECONDS * waits + _FILES_SECONDS)
    return whole[-1]


def _with_others(own: Run, found: tuple[Run, ...]) -> Run:
    """Another attempt can have the same rank with the same process id, but not the same start."""
    first = own.ranks[0]
    alike = [
        (abs((rank.started or run.started) - (first.started or own.started)), index)
        for index, run in enumerate(found)
        for rank in run.ranks
        if (run.name, rank.rank, rank.host, rank.pid)
        == (own.name, first.rank, first.host, first.pid)
    ]
    apart, index = min(alike, default=(math.inf, 0))
    return found[index] if apart < record.STALE_SECONDS else own
