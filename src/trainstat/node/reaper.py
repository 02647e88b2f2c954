"""The process that adopts an on-demand server, and so waits for it along with its own children."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from trainstat.runtime import forks, procfs

_PR_GET_CHILD_SUBREAPER = 37


def is_this_process() -> bool:
    """Whether our orphans become our children: we are a container's PID 1, or a subreaper."""
    if sys.platform != "linux" or os.getpid() == 1:
        return os.getpid() == 1
    with suppress(ImportError, OSError), forks.postponed():  # some builds of Python lack ctypes
        import ctypes

        subreaper = ctypes.c_int()
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
        return bool(subreaper.value)
    return False


def waits_only_for_us() -> bool:
    """Whether our parent is blocked in `wait`, and has no other child."""
    try:
        # Not `os.getppid`: a PID namespace may have kept the /proc, and the ids, of its host.
        parent = int(procfs.stat("self")[procfs.PARENT])
        tasks = [*Path(f"/proc/{parent}/task").iterdir()]
        if not any((task / "wchan").read_text() == "do_wait" for task in tasks):
            return False
        return sum(len((task / "children").read_text().split()) for task in tasks) == 1
    except OSError:
        return False
