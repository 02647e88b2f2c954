"""The server's side of the node directory: read every rank, and clear away those long gone."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainstat import catalog
from trainstat.model.snapshot import Series, Snapshot
from trainstat.node import directory
from trainstat.node.locks import Lock, is_held
from trainstat.runtime import threads
from trainstat.store.faults import log

MAX_LINGERING = 128
_RELOCK_SECONDS = 2.0  # in which a live rank replaces a lock file that someone deleted

Signature = tuple[int, int, int] | None


class _File(Struct):
    """What is known of one snapshot file."""

    stem: str
    signature: Signature
    last_alive: float
    linger: float
    snapshot: Snapshot | None = None  # None if it was skipped


class _Scan(Struct):
    shown: list[_File]
    expired: list[_File]
    bare_locks: set[str]  # of processes that have written no snapshot


class Reader:
    def __init__(self, path: Path, linger: float) -> None:
        self._directory, self._linger = path, linger
        self._files: dict[str, _File] = {}
        self._skipped = 0
        self._scanning = threads.Lock()

    def series(self) -> Iterator[Series]:
        for snapshot in self.snapshots():
            yield from snapshot.series()
        yield catalog.ERRORS, {"kind": "snapshot"}, float(self._skipped)

    def snapshots(self) -> list[Snapshot]:
        """The live and the lingering ranks. This changes nothing in the directory."""
        with self._scanning:
            return [file.snapshot for file in self._scan().shown if file.snapshot]

    def sweep(self) -> bool:
        """Delete the files of ranks that are no longer shown. Return whether anyone is left."""
        with self._scanning:
            scan = self._scan()
            for file in scan.expired:
                self._delete(file.stem, file.signature)
            waiting = [stem for stem in scan.bare_locks if not self._delete(stem, None)]
            return bool(scan.shown or waiting)

    def _scan(self) -> _Scan:
        try:
            directory.check(self._directory)
            names = [os.path.splitext(name) for name in os.listdir(self._directory)]
        except OSError:
            return _Scan([], [], set())
        stems = {stem for stem, suffix in names if suffix == ".json"}
        locks = {stem for stem, suffix in names if suffix == ".lock"} - {"port", "serve"}
        live, ended = self._read_all(stems, locks)
        lingering, expired = _split_ended(ended)
        return _Scan(live + lingering, expired, locks - stems)

    def _read_all(self, stems: set[str], locks: set[str]) -> tuple[list[_File], list[_File]]:
        known, self._files = self._files, {}
        live, ended = [], []
        now = time.time()
        for stem in sorted(stems):
            lock = self._directory / f"{stem}.lock"
            alive = is_held(lock)  # asked first: a rank writes its last snapshot before it lets go
            if (file := self._load(stem, known.get(stem))) is None:
                continue
            self._files[stem] = file
            running = file.snapshot if file.snapshot and file.snapshot.state == "running" else None
            if alive or (running and is_held(lock)):  # a successor may have come in between
                file.last_alive = now
                live.append(file)
            elif running and stem not in locks and now - file.last_alive < _RELOCK_SECONDS:
                live.append(file)
            else:
                ended.append(replace(file, snapshot=_died(running)) if running else file)
        return live, ended

    def _load(self, stem: str, old: _File | None) -> _File | None:
        path = self._directory / f"{stem}.json"
        if (signature := _signature(path)) is None:
            return None
        if old and old.signature == signature:
            return old
        file = _File(stem, signature, min(signature[0] / 1e9, time.time()), self._linger)
        try:
            published = directory.read(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._skipped += 1
            if old is None or old.snapshot:
                log.warning("trainstat: skipped %s: %s", path, error)
            return file
        file.snapshot = published.snapshot
        if published.linger is not None:
            file.linger = published.linger
        return file

    def _delete(self, stem: str, signature: Signature) -> bool:
        """Delete a process's files. False if it lives, or a successor has written since."""
        lock = Lock(self._directory / f"{stem}.lock")
        if is_held(lock.path):
            return False
        with suppress(OSError):
            try:
                if not lock.hold() or _signature(self._directory / f"{stem}.json") != signature:
                    return False
                for suffix in ("json", "tmp", "lock"):
                    (self._directory / f"{stem}.{suffix}").unlink(missing_ok=True)
            finally:
                lock.release()
        return True


def _split_ended(ended: list[_File]) -> tuple[list[_File], list[_File]]:
    """Those that linger, and those past their time or over the cap. Deaths and the newest stay."""
    ended.sort(key=lambda f: (not f.snapshot or f.snapshot.state != "died", -f.last_alive))
    lingering: list[_File] = []
    expired: list[_File] = []
    for file in ended:
        stays = time.time() - file.last_alive < file.linger and len(lingering) < MAX_LINGERING
        (lingering if stays else expired).append(file)
    return lingering, expired


def _signature(path: Path) -> Signature:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def _died(snapshot: Snapshot) -> Snapshot:
    """A killed rank's last snapshot, corrected: nothing in it is running any more."""
    active = catalog.ACTIVE.name
    values = {
        name: {**values, active: 0.0} if active in values else values
        for name, values in snapshot.values.items()
    }
    return replace(snapshot, state="died", values=values)
