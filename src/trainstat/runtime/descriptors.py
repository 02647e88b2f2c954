"""The files and sockets that we keep open inside a job, which may close them at any time.

After an `os.closerange`, one of our numbers can name a file of the job's. A file or socket object
would go on using that number, and close it when collected.
"""

import _socket
import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainstat.runtime import process

# It closes any descriptor. gevent's `os.close` does so only later, and Windows's takes no socket.
_close = _socket.close

_open: set["Descriptor"] = set()


class Descriptor:
    """Takes over a descriptor, and uses it only while it names the same file.

    Forked children close it, since they would keep a port or a lock beyond our death.
    """

    def __init__(self, number: int) -> None:
        self._number = _move_up(number)
        self._identity = _identify(self._number)
        _open.add(self)

    def is_ours(self) -> bool:
        try:
            return self in _open and _identify(self._number) == self._identity
        except OSError:
            return False

    def fileno(self) -> int:
        """The number, for use at once. OSError if we or the job have closed it."""
        if not self.is_ours():
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return self._number

    def is_at(self, path: os.PathLike[str]) -> bool:
        """Whether this is still open, and `path` still names its file."""
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return False
        return self.is_ours() and (status.st_dev, status.st_ino) == self._identity

    @contextmanager
    def as_socket(self) -> Iterator[_socket.socket]:
        """The bare socket type, since gevent's would open an event loop in each thread."""
        borrowed = _socket.socket(fileno=self.fileno())
        try:
            yield borrowed
        finally:
            borrowed.detach()

    def close(self) -> None:
        ours = self.is_ours()
        with suppress(KeyError, OSError):
            _open.remove(self)
            if ours:
                _close(self._number)


if sys.platform == "win32":  # where a socket is no descriptor, so `os.closerange` spares it

    def _move_up(number: int) -> int:
        return number

    def _identify(number: int) -> tuple[int, int]:
        return 0, number

else:
    import fcntl
    import resource

    def _move_up(number: int) -> int:
        """New files get the lowest free number. Up here, the job's next will not get ours."""
        try:
            lowest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024) // 2
            return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            _close(number)

    def _identify(number: int) -> tuple[int, int]:
        status = os.fstat(number)
        return status.st_dev, status.st_ino


def _close_all() -> None:
    for descriptor in [*_open]:
        descriptor.close()


process.in_forked_child(_close_all)
