"""This process's descendants: which are its workers, and which are ranks of their own."""

import os
import threading
from contextlib import suppress

from trainstat.runtime import procfs

# The name of a thread. Other processes can read it, it costs no descriptor, and a fork drops it.
_MARK = b"trainstat-rank\n"
_thread = threading.local()


def mark_as_rank() -> None:
    """Rename the calling thread, which must be one of ours, for as long as it lives."""
    if not getattr(_thread, "marked", False) and threading.get_native_id() != os.getpid():
        _thread.marked = True
        with suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as name:
            name.write(_MARK.strip())


def descendants() -> tuple[list[int], list[int]]:
    """The workers and the ranks. A rank's own descendants are neither."""
    workers: list[int] = []
    ranks: list[int] = []
    waiting = _children("self")
    while waiting:
        pid = waiting.pop()
        if _MARK in _of_each_thread(pid, "comm"):
            ranks.append(pid)
        else:
            workers.append(pid)
            waiting += _children(pid)
    return workers, ranks


def _children(pid: int | str) -> list[int]:
    return [int(child) for child in b" ".join(_of_each_thread(pid, "children")).split()]


def _of_each_thread(pid: int | str, file: str) -> list[bytes]:
    found = []
    with suppress(OSError):  # the process has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):  # the thread has
                found.append(procfs.read(f"/proc/{pid}/task/{thread}/{file}"))
    return found
