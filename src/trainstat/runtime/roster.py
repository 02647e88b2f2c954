"""The files in which a `trainstat run` and its ranks tell each other of themselves."""

import os
import signal
from contextlib import suppress

import msgspec

from trainstat.model.identity import Identity, Launch
from trainstat.model.snapshot import Snapshot
from trainstat.runtime import clock, launcher, procfs
from trainstat.runtime.config import Endpoint

VARIABLE = "_TRAINSTAT_ROSTER"
_STACKS = "stacks"
_GRACE_SECONDS = 600.0  # from a request to stop, in which a program saves and leaves


class _Entry(msgspec.Struct, frozen=True):
    pid: int
    identity: Identity | None  # None takes the process's earlier entry back
    first_on_node: bool
    version: int = 1
    stop: tuple[str, float] | None = None  # `run`'s own entry: a signal that it got, and when


def inherited() -> str | None:
    """The roster of the `run` that started this process. Its path also identifies that `run`."""
    return os.environ.get(VARIABLE) or None


def sign(path: str, identity: Identity | None) -> None:
    alone = identity is not None and identity.world_size in (None, "1")
    _append(path, _Entry(os.getpid(), identity, launcher.local_rank() == "0" or alone))


def note_stop(number: int) -> None:
    """`run` was sent this request to stop, which the job gets too."""
    if path := inherited():
        stop = signal.Signals(number).name, clock.wall()
        _append(path, _Entry(os.getpid(), None, False, stop=stop))


def recent_stop(since: float) -> str | None:
    """The signal by which the job was lately asked to stop, if that came after `since`."""
    with suppress(OSError, msgspec.DecodeError):
        since = max(since, clock.wall() - _GRACE_SECONDS)
        stops = (entry.stop for entry in _entries(inherited() or "") if entry.stop)
        return next((name for name, time in stops if time > since), None)
    return None


def wants_stacks() -> bool:
    """Whether `run` is about to stop the job, and so asks each rank where it stands."""
    return bool((path := inherited()) and os.access(f"{folder(path)}/{_STACKS}", os.F_OK))


def ask_for_stacks() -> None:
    with suppress(OSError):
        if path := inherited():
            os.mkdir(f"{folder(path)}/{_STACKS}")


def leave_last(snapshot: Snapshot) -> Snapshot:
    """Keep a rank's last snapshot for the summary, since the server may delete its own copy."""
    if snapshot.ending and snapshot.launch:
        file = f"{folder(snapshot.launch.id)}/{os.urandom(8).hex()}"
        with suppress(OSError):  # no summary is wanted
            with open(file, "xb") as opened:
                opened.write(msgspec.json.encode(snapshot))
            os.rename(file, f"{file}.last")
    return snapshot


def take_last(path: str) -> list[Snapshot]:
    """Those that have been left since the previous call."""
    snapshots = []
    with suppress(OSError, msgspec.DecodeError):
        for file in [f for f in os.scandir(folder(path)) if f.name.endswith(".last")]:
            data = procfs.read(file.path)
            os.unlink(file)
            snapshots.append(msgspec.json.decode(data, type=Snapshot))
    return snapshots


def _entries(path: str) -> list[_Entry]:
    return msgspec.json.Decoder(_Entry).decode_lines(procfs.read(path))


def _append(path: str, entry: _Entry) -> None:
    # It is missing on other nodes, and after `run` has ended.
    with suppress(OSError), open(path, "ab", buffering=0, opener=_existing) as file:
        file.write(msgspec.json.encode(entry) + b"\n")


def folder(path: str) -> str:
    """Beside the roster: where `run` takes the snapshots of ranks that have no node directory."""
    return f"{path}.ranks"


def for_summary(launch: Launch | None, endpoint: Endpoint) -> Endpoint | None:
    """Where a rank with no node directory publishes, if a `run` on this node wants a summary."""
    if launch is None or not os.path.isdir(folder(launch.id)):
        return None
    return msgspec.structs.replace(endpoint, directory=folder(launch.id), port=0)


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


class Roster:
    """The side of `run`."""

    def __init__(self) -> None:
        folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self.path = f"{folder}/trainstat-run-{os.urandom(8).hex()}"
        with suppress(OSError):  # then ranks are joined by their run and rank alone
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._size = 0
        self._entries: list[_Entry] = []

    def is_empty(self) -> bool:
        return not self._read()

    def printer(self, rank: str, *, prefixed: bool) -> Identity | None:
        """The rank that printed the records filed under `rank`, if it reports for itself."""
        entries = self._read()
        found = [e for e in entries if e.identity and e.identity.rank == rank]
        if not found and not prefixed:
            found = [entry for entry in entries if entry.first_on_node][-1:]
        return found[-1].identity if found else None

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)

    def _read(self) -> list[_Entry]:
        with suppress(OSError, msgspec.DecodeError):  # a line is being written
            if (size := os.path.getsize(self.path)) != self._size:
                latest = {entry.pid: entry for entry in _entries(self.path)}
                self._entries = [entry for entry in latest.values() if entry.identity]
                self._size = size
        return self._entries
