"""The node directory: a private folder in which the ranks and the server of one port meet.

    rank-KEY.json   a rank's latest snapshot
    rank-KEY.lock   held while that rank lives; it holds the rank's note
    idle-ID.lock    held by a process that has started but has no data yet
    idle-ID.new     a new rank's greeting, which the server deletes once it watches that process
    port.lock       held by whoever has, or is about to have, the port
    serve.lock      held by an operator's `trainstat serve`, to which others give way
    protected.lock  held by a rank that was served with a token or TLS, so that none serves without
    ID.network      held by a server that a rank started, and named for the network it listens in
    spare           there while a server stays only for a failed run's sake
    runs/           the last few runs, for the next server

Different releases meet here, so these names and their meaning never change.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from trainstat import catalog
from trainstat.model.identity import Identity
from trainstat.model.snapshot import Snapshot
from trainstat.model.values import Histogram
from trainstat.runtime.config import Endpoint

FORMAT_VERSION = 1
MAX_BYTES = 32 * 2**20


class _Header(msgspec.Struct):
    version: int


class Published(_Header):
    """The content of a snapshot file. Readers ignore fields and metrics that they do not know."""

    linger: float | None
    snapshot: Snapshot


def path_of(endpoint: Endpoint) -> Path:
    name = f"trainstat-{os.geteuid()}-{endpoint.port}"
    return Path(endpoint.directory, f"{name}-{endpoint.network}" if endpoint.network else name)


def prepare(directory: Path) -> None:
    """Create the directory if need be, and make it private. OSError unless it is ours."""
    try:
        mode = check(directory)
    except FileNotFoundError:
        _create_shared(directory.parent, 0o1777)  # like /tmp: each user has a directory in it
        directory.mkdir(0o700, exist_ok=True)
        mode = check(directory)
    if mode & 0o077:
        directory.chmod(mode & 0o700)


def _create_shared(path: Path, mode: int) -> None:
    """Create what is missing of `path` so that other users can reach it, whatever our umask."""
    if not path.exists():
        _create_shared(path.parent, 0o755)
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(mode)


def check(directory: Path) -> int:
    """Return the directory's mode, or raise OSError unless it is a real directory of ours."""
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError(f"{directory} is a link or a file, not a directory")
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to user {status.st_uid}")
    return status.st_mode


def stem_of(identity: Identity) -> str:
    """A rank's file name. It depends on run and rank alone, so a restart replaces its dead self."""
    key = msgspec.json.encode([identity.run, identity.rank])
    return f"rank-{hashlib.sha256(key).hexdigest()[:24]}"


def write(directory: Path, snapshot: Snapshot, linger: float | None) -> None:
    data = msgspec.json.encode(Published(FORMAT_VERSION, linger, snapshot))
    write_whole(f"{directory}/{stem_of(snapshot.identity)}.json", data)


def write_whole(path: str | Path, data: bytes) -> None:
    """Readers see the old file or the new, and never a part."""
    new = f"{os.path.splitext(path)[0]}.tmp"
    try:
        with open(new, "wb", opener=private) as file:
            file.write(data)
        os.replace(new, path)
    except OSError:
        with suppress(OSError):
            os.unlink(new)
        raise


def private(path: str, flags: int) -> int:
    """An opener that follows no link, waits on no FIFO, and creates files for their owner only."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def read(path: Path) -> Published:
    """Read a snapshot file, or raise OSError or ValueError with what is wrong with it."""
    with open(path, "rb", buffering=0, opener=private) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise ValueError("it is not a regular file of this user")
        if status.st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        data = file.readall()
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; upgrade the trainstat that serves")
        published = msgspec.json.decode(data, type=Published)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a whole snapshot: {error}") from None
    if stem_of(published.snapshot.identity) != path.stem:
        raise ValueError("it is not named for the rank in it")
    _check(published.snapshot)
    return published


def _check(snapshot: Snapshot) -> None:
    """One bad value must cost its own rank, not the whole scrape."""
    counts = [*snapshot.errors.values()]
    for values in snapshot.values.values():
        for name, value in values.items():
            if metric := catalog.METRICS.get(name):
                size = len(value.counts) if isinstance(value, Histogram) else None
                expected = len(metric.buckets) + 1 if metric.buckets else None
                if size != expected or metric.labels != ("name",):
                    raise ValueError(f"its {name} has the wrong shape")
                counts += value.counts if isinstance(value, Histogram) else ()
    for sample in snapshot.samples:
        metric = catalog.METRICS.get(sample.metric)
        if metric and (metric.buckets or not sample.labels.keys() <= set(metric.labels)):
            raise ValueError(f"its {sample.metric} has the wrong shape")
    if not all(0 <= count < 2**64 for count in counts):
        raise ValueError("it holds an impossible count")
