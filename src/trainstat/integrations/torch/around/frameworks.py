"""What Lightning and the Transformers Trainer do outside the sight of their callbacks."""

from typing import Any

from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import as_phase, channels, declare, monitors
from trainstat.integrations.torch.step import data, forward
from trainstat.model.phases import CHECKPOINT, EVALUATION
from trainstat.tracking.threads import local

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")  # it is published under two names


def _lightning(probe: Probe, package: Any) -> None:
    probe.wrap(package, "Trainer.save_checkpoint", *as_phase(CHECKPOINT))
    for method in ("__iter__", "__next__"):  # every kind of loader passes through these
        path = f"utilities.combined_loader.CombinedLoader.{method}"
        probe.wrap(package, path, data.waiting, data.waited)

    # Lightning calls `training_step` and not the module, and does so within the optimiser's step.
    def step(args: Args, kwargs: Kwargs) -> Any:
        return forward.began((args[0].lightning_module, *args[1:]), kwargs)

    probe.wrap(package, "strategies.Strategy.training_step", step, forward.ended)


for _package in LIGHTNING:
    declare("Lightning's phases", _package)(_lightning)


def _tell_callbacks(trainer: Any, method: str, *arguments: object) -> None:
    if monitors:
        for callback in trainer.callback_handler.callbacks:
            if action := getattr(callback, method, None):
                action(*arguments)


@declare("the Trainer's phases", "transformers.trainer")
def _transformers(probe: Probe, module: Any) -> None:
    def evaluating(args: Args, kwargs: Kwargs) -> Any:
        local.thread.enter(EVALUATION, channels)
        _tell_callbacks(args[0], "_trainstat_evaluating", args[0].model)
        return args[0]

    def evaluated(trainer: Any, result: object) -> None:
        _tell_callbacks(trainer, "_trainstat_evaluated", result is not RAISED)
        local.thread.leave(EVALUATION, channels, failed=result is RAISED)

    def trained(trainer: Any, result: object) -> None:
        _tell_callbacks(trainer, "_trainstat_trained")  # an exception skips `on_train_end`

    probe.wrap(module, "Trainer.evaluation_loop", evaluating, evaluated)
    probe.wrap(module, "Trainer.train", lambda args, kwargs: args[0], trained)
    probe.wrap(module, "Trainer._save_checkpoint", *as_phase(CHECKPOINT))
    probe.wrap(module, "Trainer.save_model", *as_phase(CHECKPOINT))
    probe.wrap(module, "Trainer.get_batch_samples", data.waiting, data.waited)
