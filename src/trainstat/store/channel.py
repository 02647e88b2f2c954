"""Recording without a lock: append to a list, and fold it into totals now and then."""

import sys
from contextlib import nullcontext
from threading import RLock
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trainstat.adapters import Adapter
from trainstat.model.values import Values, apply, metric_of

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


class _State(Struct, frozen=True):
    values: Values
    memo: Any
    dropped: int = 0
    error: str = ""  # of the latest item dropped


class Channel:
    """One adapter's totals for one name. Safe in threads, `gc.callbacks` and signal handlers.

    `items` holds the folded state and then the items recorded since. A fold works on a copy and
    commits with one slice assignment, unless another fold committed first. So an interrupt at any
    point loses nothing, nobody waits for anybody, and the list stays about one batch long.
    """

    __slots__ = ("_adapter", "_commit", "_reported", "items", "limit")

    def __init__(self, adapter: Adapter, memo: Any = None) -> None:
        self._adapter = adapter
        self._reported = 0
        self.limit = adapter.batch_size
        self.items: list[Any] = [_State({}, memo)]
        self._commit = nullcontext() if _HAS_GIL else RLock()

    def add(self, item: object) -> None:
        items = self.items
        items.append(item)
        if len(items) > self.limit:
            self.fold()

    def read(self) -> Values:
        return self.committed().values

    def committed(self) -> _State:
        # Only committed states are shown. Floats summed in other batches can differ in the last
        # bit, and to Prometheus the smallest fall is a counter reset.
        # A fold that wins the second time began after this call, and so has all that it must.
        return self.fold() or self.fold() or self.items[0]

    def problems(self) -> list[str]:
        """One message for each item that was dropped since the previous call."""
        state = self.items[0]
        count, self._reported = state.dropped - self._reported, state.dropped
        return [state.error] * count

    def drop_gauges(self) -> None:
        """For a source that has failed: its last values are no longer known to hold."""
        self.read()
        items, old = self.items, self.items[0]
        totals = {k: value for k, value in old.values.items() if metric_of(k).kind != "gauge"}
        new = replace(old, values=totals)
        with self._commit:
            if items[0] is old: items[0] = new  # noqa: E701  # fmt: skip

    def fold(self) -> _State | None:
        """Return the state with every item so far folded in, or None if another fold won."""
        items = self.items
        # Before Python 3.12, `list.copy` reads the length and then may start a collection. If a
        # hook folds in that collection, the copy reads past the end and the process crashes.
        batch = [*items]
        span = slice(len(batch))
        old: _State = batch.pop(0)
        if not batch:
            return old
        try:
            new = [self._folded(old, batch)]
        except (MemoryError, RecursionError):
            raise  # the state of the program at this moment, and no item's fault
        except Exception:
            new = [self._folded_singly(old, batch)]
            if new[0].dropped == old.dropped:
                raise  # it came from a signal handler of the job's
        with self._commit:
            # Compare and swap. It calls and allocates nothing, and is a single line, so no other
            # thread, signal handler, collection or tracer can run between the test and the store.
            if items[0] is old: items[span] = new; return new[0]  # noqa: E701, E702  # fmt: skip
        return None

    def _folded(self, old: _State, batch: list[Any]) -> _State:
        changes, memo = self._adapter.fold(batch, old.memo)
        return _State(apply(old.values, changes), memo, old.dropped, old.error)

    def _folded_singly(self, state: _State, batch: list[Any]) -> _State:
        """Leave out the items that cannot be folded, which would otherwise stay for ever."""
        for item in batch:
            try:
                state = self._folded(state, [item])
            except Exception as error:  # noqa: BLE001
                state = replace(state, dropped=state.dropped + 1, error=repr(error))
        return state
