"""Background work gives way to the training thread.

Python on another thread holds the GIL, and so holds up a step for as long as it runs. In a lull,
such as a backward pass, the training thread needs the GIL only for moments.
"""

from collections.abc import Callable

from trainstat.runtime import process

PATIENCE = 0.1  # seconds by which work may be put off

# Whether a thread trains in short steps, and is between two lulls.
is_coming: Callable[[], bool] = lambda: False  # noqa: E731
waiting: set[Callable[[], object]] = set()  # each is called once, when the next lull begins


def begin() -> None:
    """For the training thread to call, if anybody is `waiting`."""
    for wake in [*waiting]:
        waiting.discard(wake)
        wake()


process.in_forked_child(waiting.clear)
