"""The server's side of the node directory: read every rank, and clear away those long gone."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainstat import catalog
from trainstat.model.ending import Ending, settle
from trainstat.model.snapshot import Snapshot
from trainstat.node import directory, notes, parts
from trainstat.node.exit_watcher import ExitWatcher
from trainstat.node.locks import Lock, is_held
from trainstat.node.stand_in import StandIn
from trainstat.runtime import threads
from trainstat.store.faults import log

USUAL_LINGERING = 128  # more ranks linger only to keep their runs whole
MAX_LINGERING = 512
_RELOCK_SECONDS = 2.0  # in which a live rank replaces a lock file that someone deleted
_EXIT_SECONDS = 10.0  # from a rank's letting go of its lock to the end of its process
_WATCH_SECONDS = 0.1

Stamp = tuple[int, int, int] | None  # changes when a file does; None if it is missing
Observer = Callable[[list[Snapshot]], None]


class _File(Struct):
    """What is known of one snapshot file."""

    stem: str
    stamp: Stamp
    last_alive: float
    linger: float
    snapshot: Snapshot | None = None  # None if it was skipped
    live: bool = False
    lost_at: float | None = None  # when we saw its lock go


class _Scan(Struct):
    shown: list[list[_File]]  # the files of each rank, the main one first
    expired: list[_File]
    bare_locks: set[str]  # of processes that have written no snapshot


class Reader:
    def __init__(self, path: Path, linger: float, *, warn: bool = True) -> None:
        self._directory, self._linger, self._warn = path, linger, warn
        self._files: dict[str, _File] = {}
        self.skipped = 0
        self._scanning = threads.Lock()
        self._exits, self._stand_in = ExitWatcher(), StandIn()
        self._closed = False

    def snapshots(self) -> list[Snapshot]:
        """The live and the lingering ranks. This changes nothing in the directory."""
        with self._scanning:
            ranks = ([f.snapshot for f in files if f.snapshot] for files in self._scan().shown)
            return [parts.add_up(*snapshots) for snapshots in ranks if snapshots]

    def show(self, observer: Observer) -> None:
        """Give `observer` every rank, also those past their linger time, which may be 0."""
        with self._scanning:
            observer(_every_rank(self._scan()))

    def wait(self, seconds: float) -> None:
        """Wait so long, or until a rank's process ends."""
        self._exits.wait(seconds)

    def sweep(self, observer: Observer = lambda snapshots: None) -> bool:
        """`show`, and delete the files of ranks that are past their time. True if any is left."""
        with self._scanning:
            scan = self._scan()
            observer(_every_rank(scan))
            for file in scan.expired:
                self._delete(file.stem, file.stamp)
            waiting = [stem for stem in scan.bare_locks if not self._delete(stem, None)]
            return bool(scan.shown or waiting)

    def watch(self) -> None:
        """Until `close`, take each rank's exit status the moment it ends, and greet new ranks."""
        while not self._closed:
            with suppress(OSError):
                self._exits.wait(_WATCH_SECONDS)
                directory.check(self._directory)
                if new := [name for name in os.listdir(self._directory) if name.endswith(".new")]:
                    self.snapshots()
                    for name in new:
                        (self._directory / name).unlink(missing_ok=True)
        self._exits.watch(())
        with self._scanning:
            self._stand_in.keep(())

    def close(self) -> None:
        self._closed = True

    def _scan(self) -> _Scan:
        try:
            directory.check(self._directory)
            names = [os.path.splitext(name) for name in os.listdir(self._directory)]
        except OSError:
            return _Scan([], [], set())
        stems = {stem for stem, suffix in names if suffix == ".json"}
        locks = {stem for stem, suffix in names if suffix == ".lock"} - {"port", "serve"}
        files = self._read_all(stems, locks)
        shown = _without_expired(_by_rank(files))
        kept = {file.stem for rank in shown for file in rank}
        return _Scan(shown, [f for f in files if not f.live and f.stem not in kept], locks - stems)

    def _read_all(self, stems: set[str], locks: set[str]) -> list[_File]:
        known, self._files = self._files, {}
        now = time.time()
        for stem in sorted(stems):
            lock = self._directory / f"{stem}.lock"
            alive = is_held(lock)  # asked first: a rank writes its last snapshot before it lets go
            if (file := self._load(stem, known.get(stem))) is None:
                continue
            self._files[stem] = file
            running = file.snapshot is not None and file.snapshot.state == "running"
            if alive or (running and is_held(lock)):  # a successor may have come in between
                file.last_alive, file.live, file.lost_at = now, True, None
            else:
                recent = now - file.last_alive < _RELOCK_SECONDS
                file.lost_at = file.lost_at or (now if recent else None)
                file.live = running and stem not in locks and recent
        snapshots = (file.snapshot for file in self._files.values())
        processes = [s.process for s in snapshots if s and s.process and not self._closed]
        self._exits.watch(processes)
        self._stand_in.keep(processes)
        self._exits.wait(0)
        return [self._as_shown(file) for file in self._files.values()]

    def _as_shown(self, file: _File) -> _File:
        """The file, with the rank's true name and what we know of its end."""
        if (snapshot := file.snapshot) is None:
            return file
        if snapshot.shown_as:
            snapshot = replace(snapshot, identity=snapshot.shown_as, shown_as=None)
        if snapshot.state == "running" and not self._closed:
            snapshot = self._stand_in.speak_for(snapshot, is_alive=file.live)
        if file.live:
            ended = snapshot.ending
        elif snapshot.state == "running" or snapshot.process:
            ended = self._ending(file, snapshot)
        else:
            return replace(file, snapshot=snapshot)
        if (
            ended
            and ended.reason == "unknown"
            and self._exits.is_alive(snapshot.process)
            and time.time() - file.last_alive < _EXIT_SECONDS
        ):  # its status is about to tell
            return replace(
                file, snapshot=replace(snapshot, state="running", ending=None), live=True
            )
        return replace(file, snapshot=_ended(snapshot, ended) if ended else snapshot)

    def _ending(self, file: _File, snapshot: Snapshot) -> Ending:
        """Put together what the rank said and what became of its process."""
        said, status = snapshot.ending, self._exits.of(snapshot.process)
        if said is None or status is None or status.reason == "unknown":
            note = notes.read(self._directory / f"{file.stem}.lock")
            if note.process == snapshot.process:
                said = said or note.ending
                if note.status and (status is None or status.reason == "unknown"):
                    seen = status.time if status else None  # a launcher may tell of it late
                    status = replace(note.status, time=seen or note.status.time)
                status = None if note.closed else status
        if status is None or status.reason == "unknown":
            return said or status or Ending("died", "unknown", "", file.lost_at)
        return settle(said, status)

    def _load(self, stem: str, old: _File | None) -> _File | None:
        path = self._directory / f"{stem}.json"
        if (stamp := _stamp(path)) is None:
            return None
        if old and old.stamp == stamp:
            return old
        file = _File(stem, stamp, min(stamp[0] / 1e9, time.time()), self._linger)
        try:
            published = directory.read(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.skipped += 1
            if self._warn and (old is None or old.snapshot):
                log.warning("trainstat: skipped %s: %s", path, error)
            return file
        file.snapshot = published.snapshot
        if published.linger is not None:
            file.linger = published.linger
        return file

    def _delete(self, stem: str, stamp: Stamp) -> bool:
        """Delete a process's files. False if it lives, or a successor has written since."""
        lock = Lock(self._directory / f"{stem}.lock")
        if is_held(lock.path):
            return False
        with suppress(OSError):
            try:
                if not lock.hold() or _stamp(self._directory / f"{stem}.json") != stamp:
                    return False
                for suffix in ("json", "tmp", "lock"):
                    (self._directory / f"{stem}.{suffix}").unlink(missing_ok=True)
            finally:
                lock.release()
        return True


def _every_rank(scan: _Scan) -> list[Snapshot]:
    files = [*(file for rank in scan.shown for file in rank), *scan.expired]
    ranks = ([file.snapshot for file in rank if file.snapshot] for rank in _by_rank(files))
    return [parts.add_up(*snapshots) for snapshots in ranks if snapshots]


def _by_rank(files: list[_File]) -> list[list[_File]]:
    """The files that make up each rank. A skipped file stands alone."""
    claims: defaultdict[tuple[str, str], list[Snapshot]] = defaultdict(list)
    file_of = {}
    for file in files:
        if snapshot := file.snapshot:
            claims[snapshot.identity.run, snapshot.identity.rank].append(snapshot)
            file_of[id(snapshot)] = file
    ranks = [[file_of[id(part)] for part in parts.choose(each)] for each in claims.values()]
    return ranks + [[file] for file in files if file.snapshot is None]


def _without_expired(ranks: list[list[_File]]) -> list[list[_File]]:
    """Drop those that are past their time or over the cap. Deaths and the newest stay."""

    def last_alive(rank: list[_File]) -> float:
        return max(file.last_alive for file in rank)

    def has_died(rank: list[_File]) -> bool:
        return rank[0].snapshot is not None and rank[0].snapshot.state == "died"

    def run_of(rank: list[_File]) -> str:
        return rank[0].snapshot.identity.run if rank[0].snapshot else rank[0].stem

    live, lingering = [], []
    for rank in ranks:
        if any(file.live for file in rank):
            live.append(rank)
        elif time.time() - last_alive(rank) < rank[0].linger:
            lingering.append(rank)
    lingering.sort(key=lambda rank: (has_died(rank), last_alive(rank)), reverse=True)
    runs = {run_of(rank) for rank in lingering[:USUAL_LINGERING]}
    return live + [rank for rank in lingering if run_of(rank) in runs][:MAX_LINGERING]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def _ended(snapshot: Snapshot, ending: Ending) -> Snapshot:
    """A rank's last snapshot, corrected: nothing in it is running any more."""
    active = catalog.ACTIVE.name
    values = {
        name: {**values, active: 0.0} if active in values else values
        for name, values in snapshot.values.items()
    }
    return replace(snapshot, state=ending.state, ending=ending, values=values)
