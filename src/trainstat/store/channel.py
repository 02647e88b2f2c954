"""Recording without a lock: append to a list, and fold it into totals now and then."""

import sys
from contextlib import nullcontext
from threading import RLock
from typing import Any

from msgspec import Struct

from trainstat.adapters.adapter import Adapter
from trainstat.model.values import Values, apply

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


class _State(Struct, frozen=True):
    values: Values
    memo: Any


class Channel:
    """One adapter's totals for one name. Safe in threads, `gc.callbacks` and signal handlers.

    `_items` holds the folded state and then the items recorded since. A fold works on a copy and
    commits with one slice assignment, unless another fold committed first. So an interrupt at any
    point loses nothing, nobody waits for anybody, and the list stays about one batch long.
    """

    __slots__ = ("_adapter", "_commit", "_items", "_limit")

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._limit = adapter.batch_size
        self._items: list[Any] = [_State({}, None)]
        self._commit = nullcontext() if _HAS_GIL else RLock()

    def add(self, item: object) -> None:
        items = self._items
        items.append(item)
        if len(items) > self._limit:
            self._fold()

    def read(self) -> Values:
        # Only committed states are shown. Floats summed in other batches can differ in the last
        # bit, and to Prometheus the smallest fall is a counter reset.
        while (state := self._fold()) is None:
            pass
        if self._adapter.read is None or state.memo is None:
            return state.values
        return apply(state.values, self._adapter.read(state.memo))

    def _fold(self) -> _State | None:
        """Return the state with every item so far folded in, or None if another fold won."""
        items = self._items
        # Before Python 3.12, `list.copy` reads the length and then may start a collection. If a
        # hook folds in that collection, the copy reads past the end and the process crashes.
        batch = [*items]
        span = slice(len(batch))
        old: _State = batch.pop(0)
        if not batch:
            return old
        changes, memo = self._adapter.fold(batch, old.memo)
        new = [_State(apply(old.values, changes), memo)]
        with self._commit:
            # Compare and swap. It calls and allocates nothing, and is a single line, so no other
            # thread, signal handler, collection or tracer can run between the test and the store.
            if items[0] is old: items[span] = new; return new[0]  # noqa: E701, E702  # fmt: skip
        return None
