"""The latest collectives that this rank has entered. Peers that number them differently never meet.

Only those of the thread that joined the default group count, since others come at any moment.
"""

from collections import deque
from itertools import count

from trainstat.model.snapshot import Call
from trainstat.runtime import process, stacks
from trainstat.tracking.threads import Thread

_KEPT, _MAX_GROUPS = 16, 16


class Collectives:
    def __init__(self) -> None:
        self.begin(None)

    def begin(self, thread: Thread | None) -> None:
        """With no thread, the numbers would mean nothing, and none are kept."""
        self._thread, self._order = thread, count()
        self._calls: dict[str, deque[Call]] = {}

    def joined(self, group: str) -> None:
        if self._thread and len(self._calls) < _MAX_GROUPS:
            self._calls[group] = deque(maxlen=_KEPT)

    def entered(self, thread: Thread, group: str, name: str) -> None:
        if thread is self._thread and (calls := self._calls.get(group)) is not None:
            number = calls[-1].number + 1 if calls else 1
            calls.append(Call(number, name, stacks.own_place(), next(self._order)))

    def read(self) -> dict[str, tuple[Call, ...]]:
        return {group: tuple(calls) for group, calls in [*self._calls.items()]}


collectives = Collectives()
process.in_forked_child(lambda: collectives.begin(None))
