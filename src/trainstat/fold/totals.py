"""The fold itself: from events and the totals so far to new totals, and from those to metrics."""

from pickle import dumps, loads
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trainstat import catalog
from trainstat.adapters import loop
from trainstat.fold import repeats
from trainstat.fold.books import FORWARD_TIMES
from trainstat.fold.device import Lag
from trainstat.fold.events import TRAIN, DeviceLost, Event, Reached
from trainstat.fold.state import State
from trainstat.model.values import Labelled, Values, apply, merge, metric_of
from trainstat.store.store import RANK

_FROM_DEVICE = catalog.ON_DEVICE | {m: m for m in (catalog.FORWARD_DURATION, catalog.DEVICE_PHASE)}
_PATIENCE = 10  # steps, by which a loop has shown whether it has tokens and samples


class Ledger(Struct, frozen=True):
    """The totals by one clock: the host's or its device's."""

    state: State
    books: dict[int, tuple[Values, Any]] = {}  # each open one's values, and its adapter's memo

    def fold(self, events: list[Event]) -> "Ledger":
        state = _copy(self.state)
        repeats.apply(state, events)
        state.flops.warn(state.undeclared_name())
        books = {}
        for (_, kind), book in state.books.open.items():
            values, memo = self.books.get(book.serial, ({}, None))
            if book.items and kind == FORWARD_TIMES:
                values = apply(values, {catalog.FORWARD_DURATION: book.items})
            elif book.items:
                changes, memo = loop.fold(book.items, memo)
                values = apply(values, changes)
            books[book.serial], book.items = (values, memo), []
        if state.books.cost and state.books.steps >= _PATIENCE:
            state.flops.check_cost(any(catalog.FLOPS in values for values, _ in books.values()))
        return Ledger(state, books)

    def values(self) -> dict[str, Values]:
        """By name. The phases are as of the latest `Read`."""
        state, names = self.state, dict[str, Values]()
        for (name, _), book in state.books.open.items():
            values, memo = self.books[book.serial]
            merge(names.setdefault(name, {}), apply(values, loop.read(memo)) if memo else values)
        for name in names.keys() - state.training_loops():
            names[name].pop(catalog.FLOPS, None)  # a given cost is that of training
        flops, peak = state.flops.shown(state.undeclared_name()), state.flops.peak
        is_found = state.learning.is_stated or (state.books.finds_loops and not state.timing.names)
        stepping = TRAIN if is_found else next(iter(state.timing.names), "default")
        phases = state.timeline.exported if state.is_watched else {}
        per_step = state.timing.per_step or {}
        for name, changes in (
            (TRAIN, state.learning.values()),
            *((name, {catalog.FLOPS: n}) for name, n in flops.items() if isinstance(n, int)),
            (RANK, {catalog.PEAK_FLOPS: peak} if peak else {}),
            (stepping, state.learning.steps()),
            (RANK, {Labelled(catalog.PHASE_SECONDS, (p,)): phases[p] for p in phases}),
            (RANK, {Labelled(catalog.DEVICE_PHASE, (p,)): per_step[p] for p in per_step}),
        ):
            if changes:
                merge(names.setdefault(name, {}), apply({}, changes))
        return names


class Behind(Struct, frozen=True):
    """A device's totals, and what it has yet to reach."""

    ledger: Ledger  # the same as the host's up to its first report
    lag: Lag

    def fold(self, events: list[Event]) -> "Behind":
        lag, reached = self.lag.take(events)
        return Behind(self.ledger.fold(reached) if reached else self.ledger, lag)


class Totals(Struct, frozen=True):
    """Nothing in it changes once it is made, so a fold can be run twice or abandoned."""

    host: Ledger
    device: Behind | None = None

    def fold(self, events: list[Event]) -> "Totals":
        if self.device:
            is_lost = DeviceLost in map(type, events)
            return Totals(self.host.fold(events), None if is_lost else self.device.fold(events))
        if Reached not in map(type, events):
            return Totals(self.host.fold(events))
        first, report = next((i, each) for i, each in enumerate(events) if type(each) is Reached)
        host = self.host.fold(events[:first])
        device = replace(host, state=_copy(host.state))
        device.state.timing.per_step = {}
        return Totals(host, Behind(device, Lag(report))).fold(events[first:])

    def values(self) -> dict[str, Values]:
        names = self.host.values()
        for name, values in self.device.ledger.values().items() if self.device else ():
            for key, value in values.items() if name in names else ():  # else it was removed
                if metric := _FROM_DEVICE.get(metric_of(key)):
                    on_device = Labelled(metric, key.labels) if type(key) is Labelled else metric
                    names[name][on_device] = value
        return names


def _copy(state: State) -> State:
    return loads(dumps(state))  # type: ignore[no-any-return]  # many times quicker than `copy`
