"""Noticing updates of the weights that no optimiser was seen to make."""

import weakref
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from trainstat.fold.events import UpdatedByHand
from trainstat.integrations.torch.patching.probes import record
from trainstat.runtime import clock
from trainstat.tracking.threads import Thread

_WEIGHTS, _VALUES = 8, 16  # how many are compared, and how many values of each


class Weights:
    """Compares a few of a model's weights from one backward pass to the next.

    An update in place raises a weight's version, unless it goes through `.data`. That shows only in
    the values, which can be read on the CPU alone.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.has_optimizer = False
        self._model: Any = None
        self._places: list[tuple[weakref.ref[Any], str]] = []
        self.before: Sequence[object] = ()  # emptied by an optimiser's step

    def look(self, thread: Thread) -> None:
        model, thread.trained = thread.trained or self._model, None
        if thread.has_stepped or thread.stepping:
            thread.has_stepped = False
            return
        now, thread.optimizer = self._read(), None  # the next step must empty `before`
        changed = sum(old != new for old, new in zip(self.before, now, strict=False))
        # Beside an optimiser, a change of one or two is a clamp or the like, and no update.
        if changed > (len(now) // 2 if self.has_optimizer else 0):
            record(UpdatedByHand(clock.monotonic(), thread.serial, self._model.serial))
        if model is not self._model and (module := model.module()) is not None:
            self._model, self._places = model, [*islice(_places(module), _WEIGHTS)]
            now = self._read()
        self.before = now

    def _read(self) -> list[object]:
        found: list[Any] = [getattr(owner(), name, None) for owner, name in self._places]
        if any(type(weight) is not torch.nn.Parameter for weight in found):
            return []  # the model is gone, or sharded
        return [(weight._version, self.has_optimizer or _values(weight)) for weight in found]


def _places(module: Any) -> Any:
    """Where its trained weights are. A weak reference to a tensor would break `Module.to`."""
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None and weight.requires_grad:
                yield weakref.ref(part), name


def _values(weight: Any) -> str:
    if not (weight.is_cpu and weight.layout == torch.strided and weight.is_contiguous()):
        return ""
    return str(weight.detach().view(-1)[:_VALUES].tolist())  # as text, NaN equals itself


weights = Weights()
