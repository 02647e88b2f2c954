"""A callback for Lightning's Trainer."""

import inspect
import sys
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trainstat.integrations.callback_steps import Loop
from trainstat.integrations.torch.forward import ForwardTimer
from trainstat.integrations.torch.hooks import Hooks
from trainstat.integrations.torch.monitor import Monitor
from trainstat.registry import Registry, store_of
from trainstat.tracking.batch_size import Count, Counts

# Lightning is published under two names, and a Trainer accepts only the callbacks of its own.
if TYPE_CHECKING or (
    "lightning.pytorch" in sys.modules
    or not find_spec("pytorch_lightning")
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["TrainstatCallback"]

_STEPS = {
    "train": "training_step",
    "eval": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class TrainstatCallback(Callback):
    """Measures the loops "train", "eval", "test" and "predict", and all that `instrument` does.

    `samples` and `tokens` are as for `trainstat.track`.
    """

    def __init__(
        self,
        *,
        samples: Count[Any] = None,
        tokens: Count[Any] = None,
        registry: Registry | None = None,
    ) -> None:
        self._store = store_of(registry)
        self._anew = partial(type(self), samples=samples, tokens=tokens, registry=registry)
        self._counts = Counts(self._store, "TrainstatCallback", samples, tokens)
        self._loops = {name: Loop(self._store, name) for name in _STEPS}
        self._monitor: Monitor | None = None
        self._hooks: Hooks | None = None
        self._timer = ForwardTimer(self._store, "train")
        self._unseen: set[str] = set()
        self._entering = self._from_the_start = False
        self._epoch_steps = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return self._anew, ()  # for strategies that spawn their ranks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._monitor = Monitor.of(self._store)
        # A step that takes the iterator draws its own batches, and callbacks are not shown them.
        self._unseen = {
            name
            for name, method in _STEPS.items()
            if "dataloader_iter" in inspect.signature(getattr(pl_module, method)).parameters
        }

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin("train")  # a resumed epoch has no start of its own
        self._from_the_start = False
        if self._monitor:
            self._hooks = self._monitor.hooks("train")
            self._hooks.before(pl_module, self._enter_step)
            self._start_timer = self._hooks.guard(self._enter_step)
            self._stop_timer = self._hooks.guard(self._timer.stop)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._begin("train")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._from_the_start |= batch_idx == 0
        self._epoch_steps = batch_idx + 1
        self._batch("train", batch)
        self._entering = True
        # DDP first waits for other ranks' buffers, and then runs the step through the hook.
        if self._hooks and trainer.strategy.model is pl_module:
            self._start_timer(pl_module)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._hooks:
            self._stop_timer(pl_module)

    def on_train_batch_end(self, *_: Any) -> None:
        self._loops["train"].end_step()

    def on_save_checkpoint(self, *_: Any) -> None:
        self._loops["train"].not_waiting(until_now=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # `max_steps` can cut an epoch short, and `limit_train_batches` makes a short one whole.
        exhausted = trainer.is_last_batch or self._epoch_steps == trainer.num_training_batches
        self._loops["train"].end(whole=exhausted and self._from_the_start)
        self._from_the_start = False

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._begin("eval")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("eval", batch)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._loops["eval"].end_step()

    def on_validation_end(self, *_: Any) -> None:
        self._loops["eval"].end(whole=True)

    def on_test_start(self, *_: Any) -> None:
        self._begin("test")

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("test", batch)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._loops["test"].end_step()

    def on_test_end(self, *_: Any) -> None:
        self._loops["test"].end(whole=True)

    def on_predict_start(self, *_: Any) -> None:
        self._begin("predict")

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("predict", batch)

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self._loops["predict"].end_step()

    def on_predict_end(self, *_: Any) -> None:
        self._loops["predict"].end(whole=True)

    def _begin(self, name: str) -> None:
        if self._monitor:
            self._loops[name].begin()

    def _batch(self, name: str, batch: object) -> None:
        loop = self._loops[name]
        if name in self._unseen:
            loop.batch(None, None, None)
        elif self._monitor:
            waited = loop.waited()
            loop.batch(*self._counts.of(batch), waited)

    def _enter_step(self, module: Any, *_: object) -> None:
        if self._entering:  # and not when the step calls the module
            self._entering = False
            self._timer.start(module)

    def _finish(self) -> None:
        for loop in reversed(self._loops.values()):
            loop.end(whole=False)
        if self._hooks:
            self._hooks.remove()
