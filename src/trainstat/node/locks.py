"""Locks that the kernel drops when their holder dies."""

import errno
import fcntl
import os
from contextlib import closing
from io import FileIO
from pathlib import Path

from trainstat.node.directory import private
from trainstat.runtime import forks, process, threads
from trainstat.runtime.descriptors import Descriptor

_TAKEN = (errno.EACCES, errno.EAGAIN)
_NO_LOCK_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)

# A `lockf` lock belongs to the process, which cannot see it by asking and loses it on closing any
# descriptor of the file. So we keep a list of our own, and never open a file that is on it.
_ours: dict[Path, "Lock"] = {}
_mutex = threads.RLock()


def _forget_in_child() -> None:
    global _mutex
    _mutex = threads.RLock()
    _ours.clear()


process.in_forked_child(_forget_in_child)


def _open(path: Path, flags: int = 0) -> Descriptor:
    return Descriptor(private(str(path), os.O_RDWR | os.O_CREAT | flags))


class Lock:
    """A sign of life. Unlike `flock`, it does not pass to a forked worker."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Descriptor | None = None

    def hold(self) -> bool:
        """Take the lock, or take it again if its file was deleted or closed. False if taken."""
        with _mutex:
            if self.is_held():
                return True
            self.release()
            if _is_ours(self.path):
                return False
            file = _open(self.path)
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if file.is_at(self.path):
                    self._file, _ours[self.path] = file, self
            except OSError as error:
                if error.errno not in _TAKEN:
                    raise
            finally:
                if self._file is None:
                    file.close()
            return self._file is not None

    def is_held(self) -> bool:
        """Whether this very object has it."""
        return bool(self._file and self._file.is_at(self.path))

    def write(self, data: bytes) -> None:
        """Overwrite the start of the file, if we hold it."""
        if file := self._file:
            os.pwrite(file.fileno(), data, 0)

    def release(self, *, delete: bool = False) -> None:
        with _mutex:
            if file := self._file:
                self._file = None
                if _ours.get(self.path) is self:
                    del _ours[self.path]
                with closing(file):
                    if delete and file.is_at(self.path):
                        self.path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    lock = _ours.get(path)
    return bool(lock and lock.is_held())


def is_held(path: Path) -> bool:
    """Whether a live process has this `Lock`. Asking takes nothing, so it disturbs nobody."""
    with _mutex:
        if _is_ours(path):
            return True
        try:
            with FileIO(path, opener=private) as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            # Being unable to ask, for want of descriptors say, is no evidence of a death.
            return error.errno not in _NO_LOCK_FILE
        return False


def read(path: Path, size: int) -> bytes:
    """The start of a `Lock`'s file. If we hold it, nothing: opening it would cost us the lock."""
    with _mutex:
        if _is_ours(path):
            return b""
        with FileIO(path, opener=private) as file:
            return file.read(size) or b""


def has_server(directory: Path) -> bool:
    """Whether anyone has `port.lock`. Asking creates nothing."""
    try:
        # A forked child would keep the lock.
        with forks.postponed(), FileIO(f"{directory}/port.lock", opener=private) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in _TAKEN
    return False


def take_port_lock(directory: Path) -> Descriptor | None:
    """Take `port.lock`. It is an `flock`, so that it can go to a server along with the socket."""
    with forks.postponed():  # until a child would know to close it
        file = _open(directory / "port.lock", os.O_APPEND)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if error.errno in _TAKEN:
            return None
        error.filename = str(directory)  # a file system without locks, say
        raise
    return file
