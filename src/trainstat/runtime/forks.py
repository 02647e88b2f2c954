"""Keeping another thread's `fork` out of the moments that a child must not inherit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from trainstat.runtime import threads

_lock = threads.RLock()
_deadline = 0.0


@contextmanager
def postponed(seconds: float = 1.0) -> Iterator[None]:
    """Make a fork wait for the end of this block, but only during its first `seconds`."""
    global _deadline
    with _lock:
        outer, _deadline = _deadline, max(_deadline, monotonic() + seconds)
        try:
            yield
        finally:
            _deadline = outer


def _wait() -> None:
    while not _lock.acquire(timeout=0.02) and monotonic() < _deadline:
        pass


def _resume_in_parent() -> None:
    with suppress(RuntimeError):  # `_wait` gave up
        _lock.release()


def _resume_in_child() -> None:
    global _lock, _deadline
    _lock, _deadline = threads.RLock(), 0.0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
