"""The files and sockets that we keep open inside a job."""

import os
import socket
import weakref
from io import FileIO
from typing import TypeVar

from trainstat.runtime.process import in_forked_child

Handle = TypeVar("Handle", bound=socket.socket | FileIO)

_handles: weakref.WeakSet[socket.socket | FileIO] = weakref.WeakSet()


def not_inherited(handle: Handle) -> Handle:
    """Close `handle` in forked children, which would keep a port or a lock beyond our death."""
    _handles.add(handle)
    return handle


def _close_handles() -> None:
    for handle in list(_handles):
        if isinstance(handle, FileIO):
            handle.close()
        elif handle.fileno() >= 0:
            os.close(handle.detach())  # `close` waits for the files that `makefile` handed out


in_forked_child(_close_handles)
