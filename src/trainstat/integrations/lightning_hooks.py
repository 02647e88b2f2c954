"""What the Lightning callback does. It is apart from any base class, since Lightning has two."""

import inspect
import math
from typing import Any

from trainstat.fold.events import Claimed, Drew, Stated, Stepped
from trainstat.integrations.callbacks import LoopCallback, hooks_never_raise
from trainstat.model.phases import EVALUATION
from trainstat.registry import Registry
from trainstat.runtime import account
from trainstat.tracking.batch_size import BatchSize
from trainstat.tracking.counts import Count
from trainstat.tracking.threads import local

_STEPS = {
    "train": "training_step",
    "eval": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


@hooks_never_raise
class Hooks(LoopCallback):
    def __init__(
        self,
        *,
        samples: Count[Any] = None,
        tokens: Count[Any] = None,
        registry: Registry | None = None,
    ) -> None:
        super().__init__(samples, tokens, registry)
        self._sizes: dict[str, BatchSize] = {}
        self._unseen: set[str] = set()
        self._passed_on: dict[str, object] = {}
        self._from_the_start = self._evaluating = False
        self._epoch_steps, self._accumulation = 0, 1

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A step that takes the iterator draws its own batches, and callbacks are not shown them.
        self._unseen = {
            name
            for name, method in _STEPS.items()
            if "dataloader_iter" in inspect.signature(getattr(pl_module, method)).parameters
        }
        self._drive(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish()
        if self._monitor:
            if trainer.received_sigterm:  # Lightning then exits with 0
                account.stopping()
            else:
                account.failing(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._drive(trainer)  # again, in case the module's `setup` started an exporter
        self._begin_over(
            "train", trainer.train_dataloader
        )  # a resumed epoch has no start of its own
        self._from_the_start = False
        if self._monitor:
            self._monitor.watch(pl_module, "train")
            self._report_progress(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on_logged(trainer, "train")
        self._begin_over("train", trainer.train_dataloader)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._from_the_start |= batch_idx == 0
        self._epoch_steps = batch_idx + 1
        if self._monitor and self._accumulation != trainer.accumulate_grad_batches:
            self._accumulation = trainer.accumulate_grad_batches  # it divides each loss by this
            self._monitor.leave_to_framework(self._accumulation)
        self._pass_on_logged(trainer, "train")
        self._batch("train", batch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._in_epoch("train", Stepped)
        self._report_progress(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on_logged(trainer, "train")
        # `max_steps` can cut an epoch short, and `limit_train_batches` makes a short one whole.
        exhausted = trainer.is_last_batch or self._epoch_steps == trainer.num_training_batches
        self._end("train", whole=exhausted and self._from_the_start)
        self._from_the_start = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on_logged(trainer, "train")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on_logged(trainer, "train")
        self._evaluate(True)
        if not trainer.sanity_checking:
            self._begin_over("eval", trainer.val_dataloaders)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("eval", batch)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_epoch("eval", Stepped)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._evaluated("eval")
        if not trainer.sanity_checking:
            self._pass_on_logged(trainer, "eval")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluate(True)
        self._begin_over("test", trainer.test_dataloaders)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("test", batch)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_epoch("test", Stepped)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._evaluated("test")
        self._pass_on_logged(trainer, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluate(True)
        self._begin_over("predict", trainer.predict_dataloaders)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._batch("predict", batch)

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self._in_epoch("predict", Stepped)

    def on_predict_end(self, *_: Any) -> None:
        self._evaluated("predict")

    def _drive(self, trainer: Any) -> None:
        if self._stands_in and sum(isinstance(other, Hooks) for other in trainer.callbacks) > 1:
            return
        if monitor := self._find_monitor():
            self._accumulation = 1
            monitor.leave_to_framework()

    def _begin_over(self, name: str, loader: object) -> None:
        self._sizes[name] = BatchSize.of_loader(loader)
        self._begin(name)

    def _batch(self, name: str, batch: object) -> None:
        if name in self._unseen:
            self._in_epoch(name, Drew, None, None, False)
        elif name in self._epochs:
            self._in_epoch(name, Drew, *self._counts.of(batch, self._sizes[name]))

    def _evaluated(self, name: str) -> None:
        self._end(name, whole=True)
        self._evaluate(False)

    def _evaluate(self, evaluating: bool) -> None:
        if self._monitor and evaluating != self._evaluating:
            self._evaluating = evaluating
            thread = local.thread
            (thread.enter if evaluating else thread.leave)(EVALUATION, self._monitor.log.channels)

    def _report_progress(self, trainer: Any) -> None:
        if self._monitor:
            # `global_step` counts each optimiser's steps, and the estimate only one's.
            planned = trainer.max_steps if trainer.max_steps >= 0 else None
            if len(trainer.optimizers) == 1 and trainer.max_epochs is not None:
                planned = trainer.estimated_stepping_batches
            known = planned is not None and 0 <= planned < math.inf
            self._record(Stated, trainer.global_step, planned if known else None)

    def _pass_on_logged(self, trainer: Any, name: str) -> None:
        """Reads Lightning's own table: `callback_metrics` would compute, and so wait for others."""
        if self._monitor is None:
            return
        for key, value in getattr(trainer._logger_connector, "_callback_metrics", {}).items():
            if self._passed_on.get(key) is not value:
                self._passed_on[key] = value
                if name == "train" and key in ("lr", "grad_norm"):
                    self._record(Claimed, name, key)
                if (name, key) != ("train", "loss"):  # that is taken from the backward pass
                    self._monitor.scalars.put(name, key, value)

    def _finish(self) -> None:
        self._give_back()
        self._evaluate(False)
        self._passed_on.clear()
