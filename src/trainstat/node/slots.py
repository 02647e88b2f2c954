"""Claiming a place in the node directory: a snapshot file and its lock."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainstat.model.identity import Identity
from trainstat.node import directory, notes
from trainstat.node.locks import Lock
from trainstat.node.notes import Note
from trainstat.runtime import threads


class Slot:
    """`identity` names the files. It differs from `shown_as` where that name is another's."""

    def __init__(self, folder: Path, shown_as: Identity, suffix: str = "") -> None:
        self.shown_as = shown_as
        self.identity = replace(shown_as, run=shown_as.run + suffix)
        self.lock = Lock(folder / f"{directory.stem_of(self.identity)}.lock")
        self._written: Note | None = None

    def hold(self) -> bool:
        if self.lock.is_held():
            return True
        self._written = None  # the file may be a new one
        return self.lock.hold()

    def write(self, note: Note) -> None:
        if note != self._written:
            with suppress(OSError):  # the disk was full before the first
                self.lock.write(notes.encode(note))
                self._written = note

    def delete(self) -> None:
        if self.lock.is_held():
            self.lock.path.with_suffix(".json").unlink(missing_ok=True)
        self.lock.release(delete=True)


def claim(folder: Path, wanted: Identity, note: Note) -> Slot:
    """Take `wanted`, or if a live process has it, the first free one of `run~2`, `run~3`...

    A rank and the `run` that reads its output are no rivals. The later one files its part beside
    the other's, even if that has ended.
    """
    names = (replace(wanted, run=wanted.run + number) for number in _numbers())
    return next(filter(None, (_try(folder, name, note, patient=name == wanted) for name in names)))


def claim_tentatively(folder: Path, wanted: Identity, note: Note) -> Slot:
    """Take a place that leaves `wanted` free for a process that proves to be that rank."""
    slots = (Slot(folder, wanted, f"~starting{number}") for number in _numbers())
    slot = next(slot for slot in slots if slot.hold())
    slot.write(note)
    return slot


def _numbers() -> Iterator[str]:
    return itertools.chain([""], (f"~{number}" for number in itertools.count(2)))


def _try(folder: Path, name: Identity, note: Note, *, patient: bool) -> Slot | None:
    # The server holds a dead rank's lock for an instant while it deletes the files.
    for pause in [0.02] * 5 * patient + [0]:
        slot = Slot(folder, name)
        if _are_partners(note, slot.lock.path):
            slot = Slot(folder, name, "~part")
        if slot.hold():
            slot.write(note)
            return slot
        threads.sleep(pause)
    return None


def _are_partners(note: Note, lock: Path) -> bool:
    if (ours := note.launch) is None or (theirs := notes.read(lock).launch) is None:
        return False
    return ours.id == theirs.id and ours.printed != theirs.printed
