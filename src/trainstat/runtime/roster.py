"""The file in which ranks tell the `trainstat run` around them that they report for themselves."""

import os
from contextlib import suppress

import msgspec

from trainstat.model.identity import Identity, Launch
from trainstat.runtime import launcher
from trainstat.runtime.config import Endpoint

VARIABLE = "_TRAINSTAT_ROSTER"


class _Entry(msgspec.Struct, frozen=True):
    pid: int
    identity: Identity | None  # None takes the process's earlier entry back
    first_on_node: bool
    version: int = 1


def inherited() -> str | None:
    """The roster of the `run` that started this process. Its path also identifies that `run`."""
    return os.environ.get(VARIABLE) or None


def sign(path: str, identity: Identity | None) -> None:
    alone = identity is not None and identity.world_size in (None, "1")
    entry = _Entry(os.getpid(), identity, launcher.local_rank() == "0" or alone)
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
            if os.path.getsize(self.path) != self._size:
                with open(self.path, "rb") as file:
                    data = file.read()
                latest = {e.pid: e for e in msgspec.json.Decoder(_Entry).decode_lines(data)}
                self._entries = [entry for entry in latest.values() if entry.identity]
                self._size = len(data)
        return self._entries
