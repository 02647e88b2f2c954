"""A callback for the Trainer of Hugging Face Transformers."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from trainstat.integrations.callback_steps import Loop
from trainstat.integrations.torch import instrument
from trainstat.integrations.torch.hooks import Hooks
from trainstat.registry import Registry, store_of
from trainstat.runtime import clock, config
from trainstat.tracking.batch_size import Count, Counts, leading_dimension

__all__ = ["TrainstatCallback"]

Sizes = tuple[int | None, int | None]  # samples, tokens


class TrainstatCallback(TrainerCallback):
    """Measures the loops "train" and "eval", and all that `instrument` does.

    `samples` and `tokens` are a number per batch or a function of the model's keyword arguments.
    By default they are the rows of the main input and the elements of `input_ids`.
    """

    def __init__(
        self,
        *,
        samples: Count[Any] = None,
        tokens: Count[Any] = None,
        registry: Registry | None = None,
    ) -> None:
        self._registry, self._store = registry, store_of(registry)
        self._anew = partial(type(self), samples=samples, tokens=tokens, registry=registry)
        self._counts = Counts(
            self._store,
            "TrainstatCallback",
            _rows if samples is None else samples,
            _input_ids if tokens is None else tokens,
        )
        self._train, self._eval = Loop(self._store, "train"), Loop(self._store, "eval")
        self._hooks: Hooks | None = None
        self._sizes: dict[int, Sizes] = {}  # by module: DataParallel splits a batch among replicas
        self._last_forward: float | None = None
        self._waited: float | None = None
        self._from_the_start = self._optimizing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._anew, ()  # for hyperparameter searches

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch(kwargs["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end()  # it is not called after an exception
        self._watch(kwargs["model"])
        instrument(kwargs["model"], name="train", registry=self._registry)
        self._from_the_start = float(state.epoch or 0).is_integer()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._hooks:
            self._train.begin()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # All the batches of one optimiser step have been fetched by now.
        self._waited, self._optimizing = self._train.waited(), True
        self._take_sizes()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._train.batch(*self._take_sizes(expected=True), self._waited)
        self._train.end_step()
        self._waited = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.on_substep_end()
        self._optimizing = False

    def on_log(self, *_: Any, **__: Any) -> None:
        self._train.not_waiting(until_now=True)

    def on_save(self, *_: Any, **__: Any) -> None:
        self._train.not_waiting(until_now=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        stopped = control.should_training_stop or control.should_epoch_stop
        # Without a length, the Trainer's own epoch number is the share of `max_steps` done.
        sized = hasattr(getattr(kwargs["train_dataloader"], "dataset", ()), "__len__")
        exhausted = not stopped or (sized and float(state.epoch or 0).is_integer())
        self._train.end(whole=exhausted and self._from_the_start)
        self._from_the_start = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._eval.end(whole=False)
        self._train.end(whole=False)
        self._optimizing = False

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._hooks:  # it was added to the Trainer later, and has missed this batch
            self._watch(kwargs["model"])
        if self._hooks:
            # Nothing announces an evaluation, so it is dated back to this batch's forward pass.
            now = clock.monotonic()
            self._eval.begin(head_start=now - (self._last_forward or now))
            self._eval.batch(*self._take_sizes(expected=True), None)
            self._eval.end_step()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._eval.end(whole=True)
        self._train.not_waiting(until_now=True)

    def on_predict(self, *_: Any, **__: Any) -> None:
        self.on_evaluate()

    def _watch(self, model: Any) -> None:
        """The Trainer shows callbacks no batch, so a hook on the model notes each one's size."""
        if self._hooks:
            self._hooks.remove()
        if not config.disabled():
            alive, myself = weakref.ref(self), weakref.proxy(self)  # the model may outlive us
            self._hooks = Hooks(self._store.faults, lambda: alive() is not None)
            self._hooks.before(model, lambda *call: myself._note(*call))

    def _note(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return  # `torch.export`: to read a dynamic size would fix it
        replica = id(module) if "_is_replica" in vars(module) else 0
        if self._optimizing and replica in self._sizes:
            return  # another pass over the same batch
        self._last_forward = clock.monotonic()
        if kwargs.get("past_key_values") is None and kwargs.get("encoder_outputs") is None:
            # Not generation, which calls the model for each token and beam.
            main = getattr(module, "main_input_name", "input_ids")
            inputs = {main: args[0] if args else kwargs.get(main), **kwargs}
            self._sizes[replica] = self._counts.of(inputs)

    def _take_sizes(self, *, expected: bool = False) -> Sizes:
        parts = [*self._sizes.values()]
        self._sizes, self._last_forward = {}, None
        if not parts:
            if expected and self._hooks:
                self._store.faults.warn(
                    "cannot count the samples in a batch: the Trainer's model was not called on it"
                )
            return None, None
        samples, tokens = (None if None in each else sum(each) for each in zip(*parts, strict=True))
        return samples, tokens


def _rows(inputs: Mapping[str, Any]) -> int:
    if (rows := leading_dimension(inputs)) is None:
        raise ValueError("the model's inputs hold no array")
    return rows


def _input_ids(inputs: Mapping[str, Any]) -> Any:
    """Padding is included: to leave it out would wait for the device."""
    ids = inputs.get("input_ids")
    return None if ids is None else ids.numel()
