"""A device lives the host's life, later. This gives each event the time at which it got there.

Folding the events once more at those times gives the device's phases, steps and data wait, by the
same rules as the host's.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import takewhile
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from trainstat.fold.events import Asked, Collected, Event, Reached, Read

_HOSTS_OWN = (Read, Collected)
_MAX_AHEAD = 2**14  # for other threads. The launch queue bounds the training thread's events.


class Lag(Struct, frozen=True):
    report: Reached  # the latest
    ahead: tuple[Event, ...] = ()  # the events that the device has yet to reach
    time: float = 0.0  # at which it passed its latest mark

    def take(self, events: list[Event]) -> tuple["Lag", list[Event]]:
        """The lag after these events, and all that the device has reached since, at its times."""
        report, ahead, time, reached = self.report, [*self.ahead], self.time, list[Event]()
        for event in events:
            if type(event) is Reached:
                report, marks = event, [(-1e300, time), *event.marks]
                passed = [*takewhile(lambda each: each.time < report.until, ahead)]  # noqa: B023
                reached += [*_retimed(passed, marks), Read(report.time, 0)]
                ahead, time = ahead[len(passed) :], marks[-1][1]
            elif type(event) in _HOSTS_OWN:
                continue
            elif len(ahead) < _MAX_AHEAD or event.thread == report.thread:
                ahead.append(event)
        return Lag(report, tuple(ahead), time), reached


def _retimed(events: list[Event], marks: list[tuple[float, float]]) -> Iterator[Event]:
    """An event with no mark of its own comes when both the host and the device have got there.

    The end of a wait for data has none, so only the time for which the device idles is a wait.
    """
    for event in events:
        index = bisect_right(marks, event.time, key=itemgetter(0)) - 1
        moved = replace(event, time=max(event.time, marks[index][1]))
        if type(moved) is Asked:  # an epoch's first tells how long its iterator took to make
            epoch, before = moved.epoch, marks[max(index - 1, 0)][1]
            made = max(epoch.made, before)
            moved.epoch = replace(epoch, made=made, set_up=min(epoch.set_up, made - before))
        yield moved
