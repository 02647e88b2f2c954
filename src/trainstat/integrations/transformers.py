"""A callback for the Trainer of Hugging Face Transformers."""

import math
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate.state import GradientState  # type: ignore[import-untyped]
from transformers import TrainerCallback

from trainstat.adapters.loop import Batch
from trainstat.integrations.callbacks import LoopCallback, hooks_never_raise
from trainstat.integrations.torch.monitor import Monitor
from trainstat.integrations.torch.updates import learning_rate
from trainstat.registry import Registry
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.counts import Count
from trainstat.tracking.scalars import Scalars

__all__ = ["TrainstatCallback"]

# The endings of the logged keys that repeat what trainstat measures itself.
_NOT_PASSED_ON = (
    *("epoch", "total_flos", "num_input_tokens_seen", "train_loss"),
    *("runtime", "per_second", "preparation_time"),
)


@hooks_never_raise
class TrainstatCallback(LoopCallback, TrainerCallback):
    """Measures the loops "train" and "eval", and all that `instrument` does.

    `samples` and `tokens` are a number per batch or a function of the model's keyword arguments.
    By default they are the sequences in the main input and the elements of `input_ids`.
    """

    def __init__(
        self,
        *,
        samples: Count[Any] = None,
        tokens: Count[Any] = None,
        registry: Registry | None = None,
    ) -> None:
        super().__init__(("train", "eval"), samples, tokens, registry)
        self._train, self._eval = self._loops["train"], self._loops["eval"]
        self._losses: _Losses | None = None
        self._sizes: tuple[int | None, Any] | None = None  # the latest batch's samples and tokens
        self._waited: float | None = None
        self._skips_padding, self._padding = False, None
        self._from_the_start = self._optimizing = self._training = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._skips_padding = getattr(args, "include_num_input_tokens_seen", "") == "non_padding"
        self._padding = getattr(kwargs.get("processing_class"), "pad_token_id", None)
        Monitor.of(self._store)  # its probes see `train` and `evaluate` begin

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end()
        self.on_init_end(args, state, control, **kwargs)
        self._drive(kwargs["model"])
        self._training = True
        self._from_the_start = float(state.epoch or 0).is_integer()
        self._progress(state.global_step, state.max_steps or None)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._monitor:
            self._train.begin()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._monitor:  # all the batches of one optimiser step have been fetched by now
            self._waited, self._optimizing, self._sizes = self._train.waited(), True, None

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._count("train", self._waited)
        self._waited = None if self._waited is None else 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_substep_end()
        self._optimizing = False
        self._progress(state.global_step, state.max_steps or None)

    def on_log(self, *_: Any, logs: Mapping[str, Any] | None = None, **__: Any) -> None:
        if not (self._monitor and self._losses):
            return
        for key, value in (logs or {}).items():
            if key == "loss":
                self._losses.logged(value)
            elif type(value) in (int, float) and not key.endswith(_NOT_PASSED_ON):
                name = "eval" if key.startswith("eval_") else "train"
                self._monitor.scalars.put(name, key.removeprefix("eval_"), value)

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
        self._optimizing = self._training = False
        if self._monitor:
            self._monitor.drive(None)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor:
            self._count("eval", self._eval.waited())
        else:  # it was added to the Trainer later, and has missed this batch
            self._trainstat_evaluating(kwargs["model"])

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._trainstat_evaluated(True)  # for a subclass with an evaluation loop of its own

    on_predict = on_evaluate

    # The Trainer has no hook for these three, so `torch/sites/frameworks.py` calls them.

    def _trainstat_evaluating(self, model: Any) -> None:
        if not self._training:
            self._drive(model)
        if self._monitor:
            self._sizes = None
            self._eval.begin()

    def _trainstat_evaluated(self, whole: bool) -> None:
        self._eval.end(whole=whole)
        if self._monitor and not self._training:
            self._monitor.drive(None)

    _trainstat_trained = on_train_end

    def _drive(self, model: Any) -> None:
        if monitor := self._find_monitor():
            self._losses = _Losses(monitor.scalars)
            monitor.drive(self._losses)
            # The Trainer shows callbacks no batch, so each one's size is noted at the model.
            note = weakref.WeakMethod(self._note)  # the model may outlive this callback
            monitor.forward_times.watch(model, "train", lambda *call: (f := note()) and f(*call))

    def _note(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._optimizing and self._sizes:
            return  # another pass over the same batch
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return  # shapes are tensors then, and comparing them prints warnings
        if kwargs.get("past_key_values") is None and kwargs.get("encoder_outputs") is None:
            # Not generation, which calls the model for each token and beam.
            main = getattr(module, "main_input_name", "input_ids")
            inputs = {main: args[0] if args else kwargs.get(main), **kwargs}
            samples, tokens = self._counts.of(inputs, BatchSize())
            self._sizes = samples, self._tokens(inputs) if self._counts.tokens is None else tokens

    def _tokens(self, inputs: Mapping[str, Any]) -> Any:
        """A number, or a tensor that is read without waiting for the device."""
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if not hasattr(ids, "numel"):
            return None
        if self._skips_padding and getattr(mask, "shape", None) == ids.shape:  # type: ignore[union-attr]
            return mask.count_nonzero()  # type: ignore[union-attr]
        if self._skips_padding and self._padding is not None:
            return (ids != self._padding).sum()
        return ids.numel()  # type: ignore[union-attr]

    def _count(self, name: str, waited: float | None) -> None:
        if not self._monitor:
            return
        if self._sizes is None:
            self._store.faults.warn(
                "cannot count the samples in a batch: the Trainer's model was not called on it"
            )
        (samples, tokens), self._sizes = self._sizes or (None, None), None
        if not (tokens is None or isinstance(tokens, int)):
            channel = self._store.channel("loop", name)
            self._monitor.scalars.read(tokens, lambda n: channel.add(Batch(None, int(n), None)))
            tokens = None
        self._loops[name].batch(samples, tokens, waited)
        self._loops[name].end_step()


class _Losses:
    """The Trainer logs its loss rarely, and by default with every NaN filtered out.

    So each step's own loss is shown until the first is logged, and whenever it is not finite.
    """

    def __init__(self, scalars: Scalars) -> None:
        self._scalars, self._gradients = scalars, GradientState()
        self._sum = 0.0
        self._has_logged = self._nonfinite = False

    def backward(self, loss: Any) -> None:
        if loss is not None:  # the Trainer has divided it among the accumulated batches
            self._scalars.read(loss, partial(self._add, self._gradients.sync_gradients))

    def logged(self, loss: Any) -> None:
        if not self._nonfinite:
            self._scalars.put("train", "loss", loss)
        self._has_logged, self._nonfinite = True, False

    def updated(self, optimizer: Any) -> None:
        if not self._has_logged and (rate := learning_rate(optimizer)) is not None:
            self._scalars.put("train", "learning_rate", rate)

    def clipped(self, norm: Any) -> None:
        if not self._has_logged:
            self._scalars.put("train", "grad_norm", norm)

    def _add(self, last: bool, loss: float) -> None:
        self._sum += loss
        if last:
            self._nonfinite |= not math.isfinite(self._sum)
            if self._nonfinite or not self._has_logged:
                self._scalars.put("train", "loss", self._sum)
            self._sum = 0.0
