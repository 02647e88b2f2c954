"""The life of this process: forks, and how it ends."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from types import FrameType


def in_forked_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def age() -> float:
    """Seconds since this process was created, or 0 where the system does not say."""
    try:
        with open("/proc/self/stat", "rb") as stat:
            ticks = int(stat.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    module = sys.modules.get("multiprocessing.process")
    return getattr(module, "_parent_process", None) is not None or is_importing_script()


def is_importing_script() -> bool:
    """Whether this is a spawned process that still runs the top level of its parent's script."""
    module = sys.modules.get("multiprocessing.process")
    return hasattr(getattr(module, "_current_process", None), "_inheriting")


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def at_exit(action: Callable[[bool], None]) -> None:
    """Call `action(failed)` when the process ends, perhaps twice.

    There is no SIGTERM handler: with one, a rank that hangs in C code ignores the signal.
    """
    bootstrap = _bootstrap_frame()
    earlier = getattr(sys, "last_value", None)

    def run() -> None:
        # The interpreter sets `last_value` when it prints an uncaught exception.
        uncaught = getattr(sys, "last_value", None) is not earlier and not hasattr(sys, "ps1")
        status = bootstrap and bootstrap.f_locals.get("exitcode")
        action(uncaught or is_failure(sys.exc_info()[1]) or bool(status))

    atexit.register(run)
    if is_worker():  # a forked worker leaves through `os._exit`, which skips `atexit`
        from multiprocessing.util import Finalize

        Finalize(None, run, exitpriority=0)


def _bootstrap_frame() -> FrameType | None:
    """The frame in which `multiprocessing` catches a worker's exception and keeps its status."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("multiprocessing.") and "exitcode" in frame.f_code.co_varnames:
            break
        frame = frame.f_back
    return frame
