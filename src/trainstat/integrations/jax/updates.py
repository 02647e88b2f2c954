"""Counts the updates of the weights, and the gradients that go into each.

Those made outside a step which only returns gradients are inferred from its weights.
"""

import weakref
from collections.abc import Callable
from typing import Any


class Updates:
    def __init__(self) -> None:
        self.applied: int | None = 0  # gradients; None once that is unknown
        self.accumulates: int | None = 1  # so many of them for an update, within the optimiser
        self.weight: Callable[[], Any] | None = None  # one that the latest step was given
        self.passes = self._passes = 1  # the steps made with the weight before, and with this one

    def apply(self, gradients: int | None) -> None:
        self.applied = (
            None if gradients is None or self.applied is None else self.applied + gradients
        )

    def see(self, weight: Any) -> None:
        """A step with a new weight shows that gradients were applied."""
        earlier = self.weight
        if earlier and earlier() is weight:
            self._passes += 1
            return
        if earlier:
            self.passes = self._passes
            self.apply(1)
        self.weight, self._passes = weakref.ref(weight), 1

    def count(self) -> int | None:
        if self.applied is None or not self.accumulates:
            return None
        return (self.applied + self._has_one_more()) // self.accumulates

    def passes_in_each(self, *, are_outside: bool) -> int:
        return (self.accumulates or 1) * (self.passes if are_outside else 1)

    def _has_one_more(self) -> bool:
        """The latest update shows only in that the old weight is gone."""
        if (find := self.weight) is None or self._passes < self.passes:
            return False
        return (weight := find()) is None or getattr(weight, "is_deleted", bool)()
