"""The exit statuses of ranks, which are not the server's children. It takes Linux 5.3 or later."""

import fcntl
import os
import select
import signal
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from trainstat.model.ending import Ending, of_status
from trainstat.model.identity import Process
from trainstat.runtime import cgroups, clock, forks, procfs, threads
from trainstat.runtime.descriptors import Descriptor

_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # the mask and the exit code of `struct pidfd_info`


class _Watched(Struct):
    pidfd: Descriptor
    counter: str  # of out-of-memory kills
    kills: int | None  # those that the process is known to have survived


class ExitWatcher:
    def __init__(self) -> None:
        self._watched: dict[Process, _Watched] = {}
        self._ended: dict[Process, Ending | None] = {}  # None if it could not be watched
        self._mutex = threads.Lock()

    def watch(self, processes: Iterable[Process]) -> None:
        """Watch these, and forget all others."""
        wanted = set(processes)
        with self._mutex:
            for process in self._watched.keys() - wanted:
                self._watched.pop(process).pidfd.close()
            self._ended = {p: ending for p, ending in self._ended.items() if p in wanted}
            for process in wanted - self._watched.keys() - self._ended.keys():
                if watched := _open(process):
                    self._watched[process] = watched
                else:
                    self._ended[process] = None

    def is_alive(self, process: Process | None) -> bool:
        return process in self._watched

    def of(self, process: Process | None) -> Ending | None:
        return self._ended.get(process) if process else None

    def wait(self, seconds: float) -> None:
        """Take the statuses of those that have ended, waiting this long for the first."""
        with self._mutex:
            # In a rank that serves from a thread, the job may have closed our descriptors.
            self._watched = {p: w for p, w in self._watched.items() if w.pidfd.is_ours()}
            numbers = {watched.pidfd.fileno(): p for p, watched in self._watched.items()}
        if not numbers:
            return threads.sleep(seconds)
        poll = select.poll()
        for number in numbers:
            poll.register(number, select.POLLIN)
        events = poll.poll(seconds * 1000)
        now = clock.wall()
        with self._mutex:
            ended = [numbers[number] for number, event in events if event & select.POLLIN]
            ended = [process for process in ended if process in self._watched]
            # All of these first: on older kernels, a status is gone once its process is reaped.
            statuses = {p: _status(p, self._watched[p].pidfd) for p in ended}
            counts = {c: cgroups.kills(c) for c in {w.counter for w in self._watched.values()}}
            for process, watched in [*self._watched.items()]:
                kills = counts[watched.counter]
                risen = kills is not None and watched.kills is not None and kills > watched.kills
                if process in statuses:
                    self._ended[process] = _ending(statuses[process], now, risen)
                    self._watched.pop(process).pidfd.close()
                elif risen and not _is_being_killed(process):
                    watched.kills = kills
        return None


def _open(process: Process) -> _Watched | None:
    if process.pid == os.getpid() or sys.platform != "linux":
        return None
    with suppress(ImportError, OSError, OverflowError):
        pidfd = Descriptor(_pidfd_open(process.pid))
        if _is_still(process):
            counter = cgroups.kill_counter(cgroups.folders(process.pid))
            return _Watched(pidfd, counter, cgroups.kills(counter))
        pidfd.close()
    return None


def _pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    with forks.postponed():  # conda builds Python against headers too old to have that function
        import ctypes

    if (number := ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return int(number)


def _is_still(process: Process) -> bool:
    """False if the id is now another's, or comes from another container, or we may not look."""
    try:
        return procfs.identify(process.pid) == process
    except OSError:
        return False


def _status(process: Process, pidfd: Descriptor) -> int | None:
    """`/proc` has it until the parent reaps the process; from then on, Linux 6.15 keeps it."""
    with suppress(OSError, IndexError, ValueError):
        fields = procfs.stat(process.pid)
        if fields[procfs.STATE] == b"Z" and _is_still(process):
            return os.waitstatus_to_exitcode(int(fields[procfs.EXIT_CODE]))
    with suppress(OSError, ValueError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(answer)
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None


def _ending(status: int | None, time: float, out_of_memory: bool) -> Ending:
    if status is None and out_of_memory:  # the kernel has just killed a process of its cgroup
        status = -signal.SIGKILL
    if status is None:
        return Ending("died", "unknown", "", time)
    return of_status(status, time, out_of_memory=out_of_memory and status == -signal.SIGKILL)


def _is_being_killed(process: Process) -> bool:
    """Freeing a large process takes seconds, during which its SIGKILL shows as pending."""
    try:
        pending = procfs.read(f"/proc/{process.pid}/status").partition(b"ShdPnd:")[2].split()[0]
    except (OSError, IndexError):
        return True
    return bool(int(pending, 16) & (1 << (signal.SIGKILL - 1)))
