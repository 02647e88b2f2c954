"""Ending a command and all that it has started, whatever their sessions and parents."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress

from trainstat.model.identity import Process
from trainstat.runtime import procfs, roster

_KILL_SECONDS = 10.0  # a process can be stuck in a driver
_LOOK_SECONDS = 0.2
_SERVER = b"trainstat.node.daemon"  # which other jobs use too


class Offspring:
    """Without `/proc`, only the child is known."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self._mark = os.fsencode(f"{roster.VARIABLE}={roster.inherited()}\0")
        self._known: set[Process] = set()

    def end(self, grace: float) -> list[int]:
        """Ask, then kill. Returns the ids of any that are left.

        A launcher passes the request on, and to many programs a second one means "skip the
        checkpoint". So a process is asked only when it has no parent left among them.
        """
        deadline, asked = time.monotonic() + grace, set[int]()
        while (living := self._living()) and time.monotonic() < deadline + _KILL_SECONDS:
            for pid, parent in living.items():
                with suppress(OSError):
                    if time.monotonic() >= deadline:
                        os.kill(pid, signal.SIGKILL)
                    elif parent not in living and pid not in asked:
                        asked.add(pid)
                        os.kill(pid, signal.SIGTERM)
                        os.kill(pid, signal.SIGCONT)
            time.sleep(_LOOK_SECONDS)
        return [*living]

    def _living(self) -> dict[int, int]:
        """Each one's parent, by id."""
        every, has_child = dict(_processes()), self._child.returncode is None
        living = {self._child.pid: 0} if has_child else {}
        while more := {
            process: parent
            for process, parent in every.items()
            if process.pid not in living
            and (parent in living or process in self._known or self._is_marked(process, parent))
            and not _is_server(process)
        }:
            self._known.update(more)
            living |= {process.pid: parent for process, parent in more.items()}
        return living

    def _is_marked(self, process: Process, parent: int) -> bool:
        """Our own helpers have the job's environment too."""
        with suppress(OSError):
            is_ours = os.getpid() in (process.pid, parent)
            return not is_ours and self._mark in procfs.read(f"/proc/{process.pid}/environ")
        return False


def _processes() -> Iterator[tuple[Process, int]]:
    for name in os.listdir("/proc") if os.path.isdir("/proc/self") else ():
        with suppress(OSError, ValueError):
            if (fields := procfs.stat(int(name)))[procfs.STATE] != b"Z":
                yield procfs.identify(int(name)), int(fields[procfs.PARENT])


def _is_server(process: Process) -> bool:
    with suppress(OSError):
        return _SERVER in procfs.read(f"/proc/{process.pid}/cmdline")
    return False
