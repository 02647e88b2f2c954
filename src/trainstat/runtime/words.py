"""One word of memory for each thread: its open phase, and when that last changed.

A process that holds the GIL cannot publish, and one that is killed has no time to. The node's
server reads the word instead. The memory belongs to no file system and cannot be resized, so
nothing that happens to a disk can turn a write to it into a SIGBUS.
"""

import os
import struct
import sys
from contextlib import suppress
from typing import Any

from trainstat.model.identity import Process
from trainstat.runtime import process, procfs
from trainstat.runtime.descriptors import Descriptor

WORD = struct.Struct("d120s")
_COUNT = 512
_NAME = "trainstat-words"

memory: Any = bytearray(WORD.size * _COUNT)
shared: Descriptor | None = None
_free = [WORD.size * index for index in range(_COUNT - 1, 0, -1)]


def take() -> int:
    """A word's offset. Threads beyond the limit share word 0, which nobody reads."""
    try:
        return _free.pop()
    except IndexError:
        return 0


def give_back(offset: int) -> None:
    if offset:
        _free.append(offset)


def share() -> None:
    """Move the words to where the node's server can read them, if the system has such a place."""
    global memory, shared
    if shared is None and sys.platform == "linux":
        with suppress(OSError, ImportError, AttributeError):  # not every build of Python has these
            import ctypes
            import fcntl
            import mmap

            file = Descriptor(os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
            os.write(file.fileno(), memory)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            memory, shared = mmap.mmap(file.fileno(), len(memory)), file
            # Never freed, which would close a descriptor that may be the job's by then.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


def open_shared(owner: Process, number: int) -> Descriptor | None:
    """Another process's words. They stay readable after its end."""
    path = f"/proc/{owner.pid}/fd/{number}"
    with suppress(OSError):
        if procfs.identify(owner.pid) == owner and os.readlink(path).startswith(f"/memfd:{_NAME}"):
            return Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    return None


def read(file: Descriptor, offset: int) -> tuple[float, str]:
    """The time and the phase, which is empty if none is open."""
    time, phase = WORD.unpack(os.pread(file.fileno(), WORD.size, offset).ljust(WORD.size, b"\0"))
    return time, phase.rstrip(b"\0").decode(errors="ignore")


def _keep_to_child() -> None:
    global memory, shared
    memory, shared = bytearray(memory), None


process.in_forked_child(_keep_to_child)
