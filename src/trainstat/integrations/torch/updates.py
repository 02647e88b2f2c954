"""What an unmarked loop shows of its learning: optimiser steps, loss, rate and gradient norm."""

from typing import Any

from trainstat import catalog
from trainstat.integrations.torch.feed import TRAIN
from trainstat.model.values import Changes
from trainstat.store.store import RANK, Store
from trainstat.tracking.scalars import Scalars

_MAX_LOSSES = 4  # in one step


def learning_rate(optimizer: Any) -> Any:
    return optimizer.param_groups[0].get("lr") if optimizer.param_groups else None


class Updates:
    """Whatever the program reports itself is left to it."""

    def __init__(self, store: Store) -> None:
        self.count = 0
        self.overruled = False  # by a framework, which counts steps itself
        self._store, self._scalars = store, store.part(Scalars)
        self._optimizers: set[int] = set()  # those that have stepped in this update
        self._losses = 0
        self._name = ""
        self._rate: object = None
        store.sources.append(self._read)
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
            self._name, self.overruled = name, False
        self._optimizers.add(id(optimizer))
        return first

    def rate(self, optimizer: Any) -> None:
        rate = learning_rate(optimizer)
        if rate is not None and not (type(rate) is float and rate == self._rate):
            self._rate = rate if type(rate) is float else None
            self.log("lr", rate)

    def _read(self) -> tuple[str, Changes]:
        ours = self.count and not self._scalars.users_progress and not self.overruled
        return (self._name, {catalog.GLOBAL_STEP: self.count}) if ours else (RANK, {})

    def log(self, key: str, value: Any) -> None:
        scalars = self._scalars
        if key not in scalars.users_keys:
            self._logged.add(key)
            scalars.put(TRAIN, key, value)
        elif key in self._logged:  # the first step came before the program's first `log`
            self._logged.clear()
            self._rate = None
            if TRAIN not in scalars.users_names:
                self._store.channels["scalars"].pop(TRAIN, None)
