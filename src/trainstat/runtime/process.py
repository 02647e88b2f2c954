"""The life of this process: its age, its forks, and who started it."""

import os
import sys
import time
from collections.abc import Callable

from trainstat.runtime import procfs


def in_forked_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def age() -> float:
    """Seconds since this process was created, or 0 where the system does not say."""
    try:
        ticks = int(procfs.stat("self")[procfs.STARTED])
    except OSError:
        return 0.0
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)


def raise_if_from_signal_handler(error: BaseException) -> None:
    """A handler runs within whatever code is running, and what it raises belongs to the job.

    It is known by its argument, which is the frame that it interrupted.
    """
    traceback = error.__traceback__
    while traceback and (traceback := traceback.tb_next):
        frame = traceback.tb_frame
        for value in frame.f_locals.values():
            if frame.f_back and any(
                each is frame.f_back for each in (value if type(value) is tuple else [value])
            ):
                raise error


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    module = sys.modules.get("multiprocessing.process")
    return getattr(module, "_parent_process", None) is not None or is_importing_script()


def is_importing_script() -> bool:
    """Whether this is a spawned process that still runs the top level of its parent's script."""
    module = sys.modules.get("multiprocessing.process")
    return hasattr(getattr(module, "_current_process", None), "_inheriting")
