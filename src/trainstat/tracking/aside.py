"""The stretches that do not count towards a step: inner loops, evaluation and checkpoints."""

from contextvars import ContextVar

_MAX_KEPT = 1024

# Each one's (start, end), oldest first, without those nested in others. A context variable keeps
# threads and asyncio tasks apart: what one does is no part of another's step.
stretches: ContextVar[tuple[tuple[float, float], ...]] = ContextVar("trainstat", default=())


def add(start: float, end: float) -> None:
    earlier = stretches.get()
    count = len(earlier)
    while count and earlier[count - 1][0] >= start:
        count -= 1
    if count:
        start = max(start, min(earlier[count - 1][1], end))
    stretches.set((*earlier[max(count - _MAX_KEPT, 0) : count], (start, end)))


def own_time(start: float, end: float) -> float:
    """The time from `start` to `end`, less the stretches that lie within it."""
    seconds = end - start
    for began, ended in reversed(stretches.get()):
        if began < start:
            break
        if ended <= end:
            seconds -= ended - began
    return max(seconds, 0.0)
