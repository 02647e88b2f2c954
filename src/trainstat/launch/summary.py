"""Following the ranks of one `trainstat run`, for its summary. It needs no server."""

import os
import shutil
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainstat.catalog import LAST_STEP
from trainstat.cluster.record import Recorder
from trainstat.launch import summary_text, whole_job
from trainstat.launch.departures import Departures
from trainstat.model import summary
from trainstat.model.finding import Finding
from trainstat.model.snapshot import Snapshot
from trainstat.model.summary import Summary
from trainstat.node import directory, network, signature
from trainstat.node.history import History
from trainstat.node.reader import Reader
from trainstat.runtime import clock, roster, threads
from trainstat.runtime.config import Endpoint
from trainstat.runtime.roster import Roster
from trainstat.store.faults import log
from trainstat.version import __version__

_LOOK_SECONDS = 1.0


class Summarizer:
    """Make it before the first rank starts. No fault of its own changes the command's status."""

    def __init__(
        self, ranks: Roster, endpoint: Endpoint, file: str | None, record: str | None, quiet: bool
    ) -> None:
        self._roster, self._endpoint, self._file, self._quiet = ranks, endpoint, file, quiet
        self._started = clock.wall()
        self._history = History(messages=True, whole=True)
        self._departures = Departures(ranks.path)
        self._folder = Path(roster.folder(ranks.path))
        self._private = directory.path_of(replace(endpoint, directory=str(self._folder), port=0))
        self._readers: dict[Path, Reader] = {}
        self._watched: Reader | None = None  # the one that has our ranks
        self._shared_runs: set[str] = set()  # those that have other commands' ranks on this node
        self._looking = threads.Lock()
        self._is_pytorch = self._closed = self._announced = False
        self._recorder: Recorder | None = None
        self._keeps_all = bool(file or record)  # also the ranks that only print
        if file or record or not quiet:
            with suppress(OSError):  # then only the ranks in the node directory are covered
                self._folder.mkdir(0o700)
            with suppress(RuntimeError):  # out of threads: `report` then reads only the ends
                threads.start(self._follow, "trainstat-summary")
                if record:
                    self._recorder = Recorder(record, socket.gethostname(), self._history.report)

    def report(self, status: int) -> None:
        """Call it once the command has ended."""
        if self._quiet and not self._keeps_all:
            return
        try:
            self._look()
            made = self._summary(status)
            if self._is_pytorch and made.runs and not self._quiet:
                _say(summary_text.render(made))
            if self._file:
                Path(self._file).write_bytes(msgspec.json.format(msgspec.json.encode(made)) + b"\n")
        except Exception as error:  # noqa: BLE001
            log.warning("trainstat: cannot write the summary: %s", error)

    def close(self) -> None:
        self._closed = True
        shutil.rmtree(self._folder, ignore_errors=True)

    def _summary(self, status: int) -> Summary:
        own = self._history.status().runs
        runs = [replace(run, findings=self._trusted(run.findings)) for run in own]
        cleared = self._trusted(sorted(self._history.cleared(), key=lambda f: f.since))
        if self._recorder:
            runs = whole_job.runs(self._recorder, runs, waits=bool(self._file) or not self._quiet)
            cleared = tuple(each for each in cleared if each.ranks or each.cause != "hang")
        runs.sort(key=lambda run: run.started)
        return Summary(
            version=summary.VERSION,
            release=__version__,
            status=status,
            started=self._started,
            seconds=clock.wall() - self._started,
            findings=tuple(finding for run in runs for finding in run.findings),
            cleared=cleared,
            runs=tuple(runs),
        )

    def _trusted(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """Without those that look for the culprit on another node, if it may be on this one.

        Under `srun trainstat run`, each rank has a command of its own, and we see only ours.
        """
        return tuple(
            finding
            for finding in findings
            if finding.ranks
            or finding.cause not in ("hang", "crash")
            or finding.run not in self._shared_runs
        )

    def _is_ours(self, snapshot: Snapshot) -> bool:
        return snapshot.launch is not None and snapshot.launch.id == self._roster.path

    def _runs_with_others(self, ours: list[Snapshot], found: list[Snapshot]) -> set[str]:
        others = (s for s in found if s.state == "running" and not self._is_ours(s))
        return {s.identity.run for s in ours} & {s.identity.run for s in others}

    def _follow(self) -> None:
        try:
            while not self._closed:
                (self._watched.wait if self._watched else threads.sleep)(_LOOK_SECONDS)
                self._look()
        except Exception as error:  # noqa: BLE001
            log.warning("trainstat: the summary will lack findings: %r", error)

    def _look(self) -> None:
        with self._looking:
            if self._roster.is_empty() and not (self._keeps_all or self._readers):
                return  # the program only prints, so there will be no summary
            if not self._readers:
                shared = directory.path_of(network.settle(self._endpoint))
                self._readers = {p: Reader(p, 0, warn=False) for p in (shared, self._private)}
            greetings = [*self._private.glob("*.new")]
            ours: list[Snapshot] = []
            for path, reader in self._readers.items():
                found: list[Snapshot] = []
                reader.show(found.extend)
                if own := [snapshot for snapshot in found if self._is_ours(snapshot)]:
                    self._watched = reader
                    ours += own
                    self._shared_runs |= self._runs_with_others(own, found)
                    self._announce(path, own)
            ours += self._departures.missed(ours)
            self._is_pytorch |= any(s.activity and s.activity.pytorch for s in ours)
            self._history.add(ours)
            for greeting in greetings:  # as the node's server does, to say that it watches
                with suppress(OSError):
                    os.unlink(greeting)

    def _announce(self, path: Path, ranks: list[Snapshot]) -> None:
        """Say where the page is, once a rank trains and a server shows it."""
        trains = any(LAST_STEP.name in values for s in ranks for values in s.values.values())
        if trains and not (self._quiet or self._announced) and (server := signature.read(path)):
            self._announced = True
            _say(f"trainstat: status page at {server.split()[0]}/")


def _say(text: str) -> None:
    if sys.stderr:
        with suppress(OSError, ValueError):  # nobody reads it any more
            sys.stderr.write(text + "\n")
            sys.stderr.flush()
