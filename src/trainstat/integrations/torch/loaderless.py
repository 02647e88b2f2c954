"""The steps of a loop that has no DataLoader. Each backward pass ends one."""

from typing import Any

import torch

from trainstat.integrations.torch.feed import TRAIN
from trainstat.integrations.torch.patching import Args, Kwargs
from trainstat.runtime import clock
from trainstat.store.store import Store
from trainstat.tracking.batch_size import Ambiguous, BatchSize
from trainstat.tracking.stopwatch import Stopwatch
from trainstat.tracking.timeline import Timeline

_MAX_HELD = 256
_SEVERAL = "it calls several models, each perhaps on the same batch"


def is_model(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class Loaderless:
    """The samples are the rows of the model's input.

    If the steps begin with different models, as a GAN's do, one batch passes several times. Then
    a step is an update of the weights, and has no samples. The first update's steps are held back
    until that is known.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stopwatch: Stopwatch | None = None
        self._began: float | None = None
        self._model: int | None = None  # the first one called in every step
        self._time_major = False
        self._call: tuple[int, int | str] | None = (
            None  # this step's: the model, samples or why not
        )
        self._held: list[tuple[int | str, float]] | None = []
        self._several_models = self._had_loader = self._in_optimizer = False
        self._optimizers: set[int] = set()
        self._updates = 0
        timeline = store.part(Timeline)
        store.refreshers.append(lambda: self._release() if timeline.is_training_thread() else None)

    def forward(self, module: Any, args: Args, kwargs: Kwargs) -> None:
        if self._call is None and (id(module) == self._model or is_model(module)):
            if self._model is None:
                self._model, self._began = id(module), self._began or clock.monotonic()
                flags = (getattr(part, "batch_first", None) for part in module.modules())
                self._time_major = any(flag is False for flag in flags)
            self._call = id(module), self._samples(args, kwargs)

    def backward(self, *, within_optimizer: bool) -> bool:
        """Return whether that ended a step."""
        call, self._call = self._call, None
        again, self._in_optimizer = self._in_optimizer, within_optimizer  # as L-BFGS does
        if again or (self._had_loader and len(self._optimizers) > 1):
            return False
        if self._began is None:  # the forward pass is compiled, so the step's start was not seen
            self._began = clock.monotonic()
            return True
        if call and call[0] != self._model and not self._several_models:
            self._several_models, held, self._held = True, self._held, None
            if held and self._updates:  # what was held back was a single step
                self._step(_SEVERAL, held[-1][1])
        if self._several_models or (call is None and self._model is not None):
            return False
        self._step(call[1] if call else "its forward pass is compiled", clock.monotonic())
        return True

    def updated(self, optimizer: object, *, first: bool) -> bool:
        """Return whether that ended a step."""
        self._in_optimizer = False
        if len(self._optimizers) < 2:
            self._optimizers.add(id(optimizer))
        self._updates += first
        if self._updates > 1:
            self._release()
        if first and self._several_models and not self._had_loader:
            self._step(_SEVERAL, clock.monotonic())
            return True
        return False

    def stop(self) -> None:
        """A loader, or the program itself, counts the steps from here on."""
        if self._stopwatch:
            self._stopwatch.end(whole=False)
        self._stopwatch = self._began = self._model = self._call = None
        self._had_loader, self._several_models, self._held = True, False, []
        self._updates = 0

    def _samples(self, args: Args, kwargs: Kwargs) -> int | str:
        if self._time_major:
            return "the model has a layer with batch_first=False"
        inputs = args[0] if args else kwargs
        if isinstance(inputs, torch.Tensor) and inputs.dim() < 2 and inputs.is_floating_point():
            return "the model's input has no batch dimension"
        try:
            return BatchSize().count(inputs)
        except Ambiguous as error:
            return str(error)

    def _step(self, samples: int | str, now: float) -> None:
        if self._held is not None:
            self._held.append((samples, now))
            if len(self._held) >= _MAX_HELD:
                self._release()
            return
        if isinstance(samples, str):
            self._store.faults.warn(
                f"cannot count the samples of a loop with no DataLoader: {samples}. "
                "trainstat.step(samples) in the loop would",
                key="loaderless",
            )
        self._stopwatch = self._stopwatch or Stopwatch(self._store, TRAIN, self._began or now)
        self._stopwatch.batch(None if isinstance(samples, str) else samples, None, None)
        self._stopwatch.end_step(now)

    def _release(self) -> None:
        if self._held:
            held, self._held = self._held, None
            for step in held:
                self._step(*step)
