"""The fold itself: from events and the totals so far to new totals, and from those to metrics."""

from pickle import dumps, loads
from typing import Any

from msgspec import Struct

from trainstat import catalog
from trainstat.adapters import loop
from trainstat.fold.books import FORWARD_TIMES
from trainstat.fold.events import TRAIN, Event
from trainstat.fold.state import State
from trainstat.model.values import Labelled, Values, apply, merge
from trainstat.store.store import RANK


class Totals(Struct, frozen=True):
    """Nothing in it changes once it is made, so a fold can be run twice or abandoned."""

    state: State
    books: dict[int, tuple[Values, Any]] = {}  # each open one's values, and its adapter's memo

    def fold(self, events: list[Event]) -> "Totals":
        state: State = loads(dumps(self.state))  # a deep copy, many times quicker than `copy`'s
        state.apply(events)
        books = {}
        for (_, kind), book in state.books.open.items():
            values, memo = self.books.get(book.serial, ({}, None))
            if book.items and kind == FORWARD_TIMES:
                values = apply(values, {catalog.FORWARD_DURATION: book.items})
            elif book.items:
                changes, memo = loop.fold(book.items, memo)
                values = apply(values, changes)
            books[book.serial], book.items = (values, memo), []
        return Totals(state, books)

    def values(self) -> dict[str, Values]:
        """By name. The phases are as of the latest `Read`."""
        state, names = self.state, dict[str, Values]()
        for (name, _), book in state.books.open.items():
            values, memo = self.books[book.serial]
            merge(names.setdefault(name, {}), apply(values, loop.read(memo)) if memo else values)
        is_found = state.learning.is_stated or (state.books.finds_loops and not state.timing.names)
        stepping = TRAIN if is_found else next(iter(state.timing.names), "default")
        phases = state.timeline.exported if state.is_watched else {}
        device = state.timing.device_phases
        for name, changes in (
            (TRAIN, state.learning.values()),
            (stepping, state.learning.steps()),
            (RANK, {Labelled(catalog.PHASE_SECONDS, (p,)): phases[p] for p in phases}),
            (RANK, {Labelled(catalog.DEVICE_PHASE, (p,)): device[p] for p in device}),
        ):
            if changes:
                merge(names.setdefault(name, {}), apply({}, changes))
        return names
