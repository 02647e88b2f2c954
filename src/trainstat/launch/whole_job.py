"""A command's runs with the other machines' ranks, as far as a record has them in time."""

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
            by_process = {key: run for run in found for key in _processes(run)}
            whole.append([by_process.get(_processes(run)[0], run) for run in own])
            if time.monotonic() >= deadline or all(run.state != "running" for run in whole[-1]):
                return
            time.sleep(1)

    recorder.finish(gather, _OTHERS_SECONDS * waits + _FILES_SECONDS)
    return whole[-1]


def _processes(run: Run) -> list[tuple[object, ...]]:
    return [(run.name, rank.rank, rank.host, rank.pid) for rank in run.ranks]
