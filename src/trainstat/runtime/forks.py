"""Keeping another thread's `fork` out of the moments that a child must not inherit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from trainstat.runtime import threads

_gate = threads.RLock()  # held across a fork, so that no block begins at the last moment
_blocks: dict[object, tuple[int, float]] = {}  # the thread and the deadline of each


@contextmanager
def postponed(seconds: float = 1.0) -> Iterator[None]:
    """Make a fork wait for the end of this block, but only during its first `seconds`."""
    key = object()
    try:
        with _gate:
            _blocks[key] = threads.get_ident(), monotonic() + seconds
        yield
    finally:
        _blocks.pop(key, None)


def _latest_deadline() -> float:
    us = threads.get_ident()
    return max((until for thread, until in [*_blocks.values()] if thread != us), default=0.0)


def _wait() -> None:
    _gate.acquire()
    limit = _latest_deadline()  # blocks that keep coming must not put the fork off for ever
    while monotonic() < min(limit, _latest_deadline()):
        _gate.release()
        threads.sleep(0.001)
        _gate.acquire()


def _resume_in_parent() -> None:
    with suppress(RuntimeError):  # Ctrl-C ended `_wait`
        _gate.release()


def _resume_in_child() -> None:
    global _gate
    _gate = threads.RLock()
    _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
