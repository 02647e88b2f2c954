"""The steps of a loop that has no DataLoader. Each backward pass ends one."""

from typing import Any
from weakref import WeakValueDictionary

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
_REPEATED = "it calls the model several times for one backward pass"


def is_model(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class Loaderless:
    """The samples are the rows of the model's input.

    If the steps begin with different models, as a GAN's do, one batch passes several times. Then
    a step is an update of the weights, and has no samples. The first update's steps are held back
    until that is known. A model that takes over for good, as in a sweep, continues the loop.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._size = store, BatchSize()
        self._stopwatch: Stopwatch | None = None
        self._began: float | None = None
        self._model: int | None = None  # the first one called in every step
        self._models: WeakValueDictionary[int, Any] = WeakValueDictionary()  # it, and earlier ones
        self._time_major = False
        # This step's first model, its `training`, and its samples or why they are unknown.
        self._call: tuple[int, bool, int | str] | None = None
        # Whether that model's calls disagree about the samples, in this step and in the last.
        self._unclear = self._was_unclear = False
        self._held: list[tuple[int | str, float]] | None = []
        self._several_models = self._had_loader = self._in_optimizer = False
        self._optimizers: set[int] = set()
        self._updates = 0
        timeline = store.part(Timeline)
        store.refreshers.append(lambda: self._release() if timeline.is_training_thread() else None)

    def forward(self, module: Any, training: bool, args: Args, kwargs: Kwargs) -> None:
        call, model = self._call, id(module)
        if call is None and (model == self._model or is_model(module)):
            if model != self._model and self._takes_over(model):
                self._adopt(module)
            self._call = model, training, self._samples(args, kwargs)
        elif call and call[0] == model:
            # The earlier call may have been a trial or a validation, with no backward pass. Calls
            # on the same number of rows are views of one batch, unless each has a single row.
            samples = self._samples(args, kwargs)
            self._unclear = call[1] == training and (
                self._unclear or samples != call[2] or samples == 1
            )
            self._call = model, training, samples

    def backward(self, *, within_optimizer: bool) -> bool:
        """Return whether that ended a step."""
        call, self._call = self._call, None
        unclear = self._unclear and self._was_unclear
        self._unclear, self._was_unclear = False, self._unclear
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
        samples = call[2] if call else "its forward pass is compiled"
        if unclear:
            samples = _REPEATED
            self._held = self._held and [(samples, ended) for _, ended in self._held]
        self._step(samples, clock.monotonic())
        return True

    def updated(self, optimizer: object, *, first: bool) -> bool:
        """Return whether that ended a step."""
        self._in_optimizer = False
        if len(self._optimizers) < 2:
            self._optimizers.add(id(optimizer))
        self._updates += first
        if self._held and self._updates > 1:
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

    def _takes_over(self, model: int) -> bool:
        """Whether this is the loop's first model, or a new one in a loop that had only one."""
        settled = self._held is None and not self._several_models
        return self._model is None or (settled and model not in self._models)

    def _adopt(self, module: Any) -> None:
        self._model, self._began = id(module), self._began or clock.monotonic()
        self._models[id(module)] = module
        flags = (getattr(part, "batch_first", None) for part in module.modules())
        self._time_major = any(flag is False for flag in flags)

    def _samples(self, args: Args, kwargs: Kwargs) -> int | str:
        if self._time_major:
            return "the model has a layer with batch_first=False"
        # While it is traced, a tensor's shape holds tensors, and comparing them prints warnings.
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return "the model is being traced"
        inputs = args[0] if args else kwargs
        if isinstance(inputs, torch.Tensor) and inputs.dim() < 2 and inputs.is_floating_point():
            return "the model's input has no batch dimension"
        try:
            return self._size.count(inputs)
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
