"""The note in a rank's lock file. Its space is taken at the claim, before a disk can fill."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from trainstat.model.ending import Ending
from trainstat.model.identity import Launch, Process
from trainstat.node import directory, locks, network
from trainstat.runtime import config, roster

VERSION = 1  # readers ignore fields that they do not know, so adding some keeps it
_BYTES = 2048


class Note(msgspec.Struct, frozen=True):
    process: Process | None = None
    launch: Launch | None = None
    ending: Ending | None = None  # the rank's own account, so far
    closed: bool = False  # the rank ended before its process, whose status then says nothing
    status: Ending | None = None  # as its parent saw it
    version: int = VERSION


def encode(note: Note) -> bytes:
    return msgspec.json.encode(note).ljust(_BYTES)


def read(path: Path) -> Note:
    """Another process's note. Empty if it is of another version, or absent as in 0.1.0."""
    try:
        note = msgspec.json.decode(locks.read(path, _BYTES), type=Note)
    except (OSError, msgspec.DecodeError, RecursionError):
        return Note()
    return note if note.version == VERSION else Note()


def add_status(settings: dict[str, Any], pid: int, status: Ending) -> None:
    """Tell the server of these settings how a child of ours has ended, if it was a rank."""
    with suppress(OSError, ValueError):  # a setting's file may be gone
        folder = directory.path_of(network.settle(config.endpoint(**settings)))
        for path in folder.glob("rank-*.lock"):
            note = read(path)
            is_ours = (note.launch and note.launch.id) == roster.inherited()
            if is_ours and note.process and note.process.pid == pid:
                lock = locks.Lock(path)
                try:
                    if lock.hold():
                        lock.write(encode(msgspec.structs.replace(note, status=status)))
                finally:
                    lock.release()
