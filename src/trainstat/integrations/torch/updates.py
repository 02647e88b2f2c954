"""What an unmarked loop shows of its learning: optimiser steps, loss, rate and gradient norm."""

from typing import Any

from trainstat import catalog
from trainstat.integrations.torch.feed import TRAIN
from trainstat.store.store import Store
from trainstat.tracking.scalars import Scalars

_MAX_LOSSES = 4  # in one step


def learning_rate(optimizer: Any) -> Any:
    return optimizer.param_groups[0].get("lr") if optimizer.param_groups else None


class Updates:
    """Whatever the program reports itself is left to it."""

    def __init__(self, store: Store) -> None:
        self.count = 0
        self._store, self._scalars = store, store.part(Scalars)
        self._optimizers: set[int] = set()  # those that have stepped in this update
        self._losses = 0
        self._shown: str | None = None  # the name under which the count stands
        self._logged: set[str] = set()

    def new_batch(self) -> None:
        self._optimizers.clear()

    def new_step(self) -> None:
        self._losses = 0

    def loss(self, loss: Any) -> None:
        """A GAN has several in a step, which as one series would only flicker."""
        self._losses += 1
        if self._losses <= _MAX_LOSSES:
            self.log("loss" if self._losses == 1 else f"loss_{self._losses}", loss)

    def stepped(self, optimizer: Any, name: str) -> bool:
        """Return whether this begins an update: several optimisers on one batch are one."""
        first = not self._optimizers or id(optimizer) in self._optimizers
        if first:
            self._optimizers.clear()
            self.count += 1
            shown = None if self._scalars.users_progress else name
            if self._shown not in (None, shown, *self._scalars.users_progress):
                self._store.update(self._shown, {catalog.GLOBAL_STEP: None})  # type: ignore[arg-type]
            self._shown = shown
            if shown:
                self._store.update(shown, {catalog.GLOBAL_STEP: self.count})
        self._optimizers.add(id(optimizer))
        return first

    def log(self, key: str, value: Any) -> None:
        scalars = self._scalars
        if key not in scalars.users_keys:
            self._logged.add(key)
            scalars.put(TRAIN, key, value)
        elif key in self._logged:  # the first step came before the program's first `log`
            self._logged.clear()
            if TRAIN not in scalars.users_names:
                self._store.channels["scalars"].pop(TRAIN, None)
