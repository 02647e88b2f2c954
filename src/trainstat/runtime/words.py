"""A word of memory for each thread, with the time at which it last came into each phase.

A process that holds the GIL cannot publish, and one that is killed has no time to. The node's
server reads the word instead. The memory belongs to no file system and cannot be resized, so
nothing that happens to a disk can turn a write to it into a SIGBUS.
"""

import itertools
import os
import sys
from contextlib import suppress
from typing import Any

from trainstat.model.identity import Process
from trainstat.runtime import process, procfs
from trainstat.runtime.descriptors import Descriptor

_SLOTS, _NAME_BYTES, _THREADS = 64, 128, 128
_WORD_BYTES, _FIRST = 8 * _SLOTS, _SLOTS * _NAME_BYTES  # the phases' names come before the words
_NAME = "trainstat-words"
_CLOEXEC_AND_SEALING, _ADD_SEALS, _SHRINK_AND_GROW = 3, 1033, 6  # as Linux numbers them

_slots: dict[str, int] = {}
_next_slot = itertools.count(1)  # the first is for the time when no phase is open
_memory: Any = bytearray(_FIRST + _WORD_BYTES * _THREADS)
shared: Descriptor | None = None
_free: list[int] = [*range(_FIRST, len(_memory), _WORD_BYTES)]


def slot(phase: str) -> int:
    """Phases beyond the limit share the last slot, which has no name."""
    if phase not in _slots and (index := next(_next_slot)) < _SLOTS - 1:
        name = phase.encode(errors="replace")[:_NAME_BYTES]
        _memory[index * _NAME_BYTES : index * _NAME_BYTES + len(name)] = name
        _slots[phase] = index
    return _slots.get(phase, _SLOTS - 1)


def view(offset: int) -> Any:
    """A word's slots, until `share` or a fork moves them."""
    memory = _memory if offset else bytearray(_WORD_BYTES)
    return memoryview(memory)[offset : offset + _WORD_BYTES].cast("d")


def take() -> int:
    """A word's offset. Threads beyond the limit get 0, for a word that nobody can read."""
    try:
        return _free.pop()
    except IndexError:
        return 0


def give_back(offset: int) -> None:
    if offset:
        _free.append(offset)


def share() -> None:
    """Move the words to where the node's server can read them, if the system has such a place."""
    global _memory, shared
    if shared is None and sys.platform == "linux":
        with suppress(OSError, ValueError, ImportError, AttributeError):  # an old libc, say
            import ctypes
            import fcntl
            import mmap

            # conda builds Python against headers too old for `os.memfd_create` and its flags.
            file = Descriptor(ctypes.CDLL(None).memfd_create(_NAME.encode(), _CLOEXEC_AND_SEALING))
            os.write(file.fileno(), _memory)
            fcntl.fcntl(file, _ADD_SEALS, _SHRINK_AND_GROW)
            _memory, shared = mmap.mmap(file.fileno(), len(_memory)), file
            # Never freed, which would close a descriptor that may be the job's by then.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_memory))


def open_shared(owner: Process, number: int) -> Descriptor | None:
    """Another process's words. They stay readable after its end."""
    path = f"/proc/{owner.pid}/fd/{number}"
    with suppress(OSError):
        if procfs.identify(owner.pid) == owner and os.readlink(path).startswith(f"/memfd:{_NAME}"):
            return Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    return None


def read(file: Descriptor, offset: int) -> tuple[float, str]:
    """The time and the phase, which is empty if none is open."""
    word = os.pread(file.fileno(), _WORD_BYTES, offset).ljust(_WORD_BYTES, b"\0")
    time, index = max(zip(memoryview(word).cast("d"), range(_SLOTS), strict=True))
    phase = os.pread(file.fileno(), _NAME_BYTES, index * _NAME_BYTES)
    return time, phase.rstrip(b"\0").decode(errors="ignore")


def _keep_to_child() -> None:
    global _memory, shared
    _memory, shared = bytearray(_memory), None


process.in_forked_child(_keep_to_child)
