"""Folding a run of like steps together, at a fraction of the cost of their events one by one.

The state takes in a run's steps as usual until two in a row add the same counts. If arithmetic
on the second one's times gives what the state wrote for it, that arithmetic is done for the rest.
Of those the state sees only the last, so that it ends as if it had seen all.
"""

from collections.abc import Callable, Iterator
from itertools import cycle, groupby, repeat
from math import isclose, isfinite
from operator import attrgetter, sub
from typing import Any

from msgspec import Struct

from trainstat.adapters.loop import Batch, Step
from trainstat.fold import events as e
from trainstat.fold.state import State
from trainstat.model.phases import COMMUNICATION, FORWARD

FEWEST = 6  # steps in a run
_TRIES = 4  # steps, within which a run must have become steady
_MAX_EVENTS = 32  # in a step

Times = list[list[float]]  # for each event of a step and the next one's first: its time in each


class _Form(Struct):
    """What like steps share, by the positions of their events."""

    phases: list[str]  # from each to the next
    draws: list[int]
    untracked: list[int]  # the draws whose wait no tracked loop reports


def _all_but_time(kind: Any, value: str = "") -> Callable[[Any], object]:
    """Of a value that changes at each step, it matters only whether it is a finite number."""
    others = (name for name in kind.__struct_fields__ if name not in ("time", value))
    fields, number = attrgetter("__class__", *others), attrgetter(value or "time")

    def with_value(event: e.Event) -> object:
        its = number(event)
        return fields(event), its is None or (False if isfinite(its) else id(event))

    return with_value if value else fields


# What must be equal in the events of like steps. A step with another kind of event is like none.
_SHAPES: dict[type, Callable[[Any], object]] = {
    **{kind: _all_but_time(kind) for kind in (e.Asked, e.Got, e.Called, e.Returned)},
    **{kind: _all_but_time(kind) for kind in (e.BackwardEnded, e.Entered, e.Left)},
    e.Backward: _all_but_time(e.Backward, "loss"),
    e.Updated: _all_but_time(e.Updated, "rate"),
    e.Measured: _all_but_time(e.Measured, "value"),
}


def apply(state: State, events: list[e.Event]) -> None:
    done = 0
    for start, size, steps in _runs(events):
        state.apply(events[done : start + 1])
        done = start + _apply_run(state, events[start : start + steps * size + 1], size)
    state.apply(events[done:])


def _runs(events: list[e.Event]) -> Iterator[tuple[int, int, int]]:
    """Where each starts, a step's events and the steps. A step begins with a draw."""
    kinds, start, stride = [*map(type, events)], 0, 1
    while True:
        try:
            start = kinds.index(e.Asked, start)
        except ValueError:
            return
        size = _step_size(events[start : start + _MAX_EVENTS + 1])
        if not size:
            start += 1
            continue
        # A few first, so that steps which always differ cost little.
        if _like_steps(events[start : start + FEWEST * size + 1], size) == FEWEST:
            steps, stride = _like_steps(events[start:], size), 1
            yield start, size, steps
        else:  # often one step alone differs, such as an epoch's first
            steps, stride = stride, FEWEST
        start += size * steps


def _like_steps(events: list[e.Event], size: int) -> int:
    """How many of the first steps are alike, and followed by the draw of one more."""
    end = len(events)
    for at in range(size):
        for key in (type, _SHAPES.get(type(events[at]), id)):
            _, alike = next(groupby(events[at:end:size], key))
            end = min(end, at + size * len([*alike]))
    return (end - 1) // size


def _step_size(events: list[Any]) -> int:
    """The events until the same loader's next draw. 0 if another loader's begins the step."""
    for at, event in enumerate(events):
        if at and type(event) is e.Asked and event.epoch.serial == events[0].epoch.serial:
            return 0 if at > 2 and type(events[at - 1]) is e.Got else at
    return 0


def _apply_run(state: State, run: list[Any], size: int) -> int:
    """The state has had the run's first event. Return how many it has had in the end."""
    seen, earlier = _Written(state), None
    for done in range(size, (_TRIES + 1) * size, size):
        step = run[done - size : done + 1]
        form, before, seen = _apply_step(state, step), seen, _Written(state)
        added = form, seen.counts_since(before)
        is_steady, earlier = added == earlier and _is_settled(state, step), added
        if is_steady and seen.follows(before, form, _times(step, size)):
            state.apply(run[-size:])
            seen.repeat(before, form, _times(run[done:], size))
            return len(run)
    return done + 1


def _apply_step(state: State, step: list[Any]) -> _Form:
    phases = []
    for event in step[1:]:
        phases.append(state.timeline.phase)
        state.apply([event])
    draws = [at for at, event in enumerate(step[:-1]) if type(event) is e.Asked]
    return _Form(phases, draws, [at for at in draws if step[at].epoch.name is None])


def _is_settled(state: State, step: list[Any]) -> bool:
    """Whether the step leaves nothing but what `_Written` has, and what the next one replaces."""
    thread = state.timeline.trainer.thread
    finder, intake = state.finders.get(thread), state.declared.intakes.get(thread)
    epochs = [event.epoch.serial for event in step if type(event) is e.Asked]
    return (
        all(event.thread == thread or type(event) is e.Measured for event in step)
        and (finder is None or all(map(finder.draws.is_settled, epochs)))
        and (intake is None or intake.is_settled())
        and (state.learning.is_settled() and state.timing.is_settled())
        and not state.timeline.seconds.get(COMMUNICATION)  # `Evenness` needs each update
    )


class _Written:
    """What adds up from step to step, as it is at one moment."""

    def __init__(self, state: State) -> None:
        lane = state.timeline.trainer
        self._state, self.books = state, {**state.books.open}
        self.lengths = {name: len(book.items) for name, book in self.books.items()}
        self.seconds, self.flops = {**state.timeline.seconds}, {**state.flops.totals}
        self.steps, self.updates = state.books.steps, state.learning.updates
        self.waited = lane.waited or 0.0
        self.fixed = [*lane.stack], lane.asides.stretches[-1:], [*self.books]  # in like steps
        self._intake = state.declared.intakes.get(lane.thread)
        self.tokens = self._intake.learned if self._intake else 0  # that no declared loop has taken

    def counts_since(self, before: "_Written") -> tuple[object, ...]:
        items = [length - before.lengths.get(name, 0) for name, length in self.lengths.items()]
        steps, updates = self.steps - before.steps, self.updates - before.updates
        return items, steps, updates, self.tokens - before.tokens

    def follows(self, before: "_Written", form: _Form, times: Times) -> bool:
        """Whether the arithmetic on one step leads from `before` to here."""
        if self.fixed != before.fixed:
            return False
        spent = _spent(form, times)
        pairs: list[tuple[object, object]] = [
            (seconds - before.seconds.get(phase, 0.0), spent.get(phase, 0.0))
            for phase, seconds in self.seconds.items()
        ]
        pairs.append((self.waited - before.waited, _waited(form, times)))
        for name, book in self.books.items():
            items = book.items[before.lengths[name] :]
            pairs += zip(items, _like(items, form, times), strict=True)
        return all(_is_near(*pair) for pair in pairs)

    def repeat(self, before: "_Written", form: _Form, times: Times) -> None:
        """Replace what the state has written since, for one step that seemed to last for all."""
        state, steps = self._state, len(times[0])
        spent = _spent(form, times)
        state.timeline.seconds.update({p: self.seconds.get(p, 0.0) + spent[p] for p in spent})
        for name, book in self.books.items():
            del book.items[self.lengths[name] :]
            book.items += _like(book.items[before.lengths[name] :], form, times)
        if form.untracked:
            state.timeline.trainer.waited = self.waited + _waited(form, times)
        for loop, total in self.flops.items():
            if isinstance(total, int) and isinstance(earlier := before.flops.get(loop, 0), int):
                state.flops.totals[loop] = total + steps * (total - earlier)
        if self._intake:
            self._intake.learned += (steps - 1) * (self.tokens - before.tokens)
        state.books.steps += (steps - 1) * (self.steps - before.steps)
        state.learning.repeats += (steps - 1) * (self.updates - before.updates)


def _times(events: list[e.Event], size: int) -> Times:
    times = [event.time for event in events]
    return [*(times[at:-1:size] for at in range(size)), times[size::size]]


def _spans(times: Times, at: int) -> Iterator[float]:
    """In each step, from the event at this position to the next."""
    return map(sub, times[at + 1], times[at])


def _spent(form: _Form, times: Times) -> dict[str, float]:
    spent = dict.fromkeys(form.phases, 0.0)
    for at, phase in enumerate(form.phases):
        spent[phase] += sum(_spans(times, at))
    return spent


def _waited(form: _Form, times: Times) -> float:
    return sum((sum(_spans(times, at)) for at in form.untracked), 0.0)


def _like(items: list[Any], form: _Form, times: Times) -> list[object]:
    """What the steps write in a book, if the one before them wrote these items."""
    written: list[object] = []
    draws = cycle(form.draws)
    for item in items:
        if type(item) is Step:
            written += map(Step, times[-1], map(sub, times[-1], times[0]), repeat(item.samples))
        elif type(item) is Batch and item.waited is None:
            written += [item] * len(times[0])
        elif type(item) is Batch:
            waits = _spans(times, next(draws))
            written += map(Batch, repeat(item.samples), repeat(item.tokens), waits)
        else:
            calls = (_spans(times, at) for at, p in enumerate(form.phases) if p == FORWARD)
            written += [*map(sum, zip(*calls, strict=True))] or [None]
    return written


def _is_near(ours: Any, theirs: Any) -> bool:
    if type(ours) is float and type(theirs) is float:
        return isclose(ours, theirs, abs_tol=1e-8)  # rounding, in a year's seconds
    return bool(ours == theirs)
