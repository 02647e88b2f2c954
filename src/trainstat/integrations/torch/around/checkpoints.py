"""Saving to disk."""

import io
import os
import sys
from typing import Any

import torch

from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import as_phase, declare
from trainstat.model.phases import CHECKPOINT
from trainstat.runtime import evidence
from trainstat.tracking.threads import local


def _is_checkpoint(args: Args, kwargs: Kwargs) -> bool:
    """Not a dataset's cache, nor the pickling of a tensor, which saves it to memory."""
    return local.thread.inside is None and not isinstance(_target(args, kwargs), io.BytesIO)


def _target(args: Args, kwargs: Kwargs) -> object:
    return args[1] if len(args) > 1 else kwargs.get("f")


@declare("checkpoints by torch.save", "torch")
def _save(probe: Probe, _: object) -> None:
    enter, leave = as_phase(CHECKPOINT, _is_checkpoint)

    def began(args: Args, kwargs: Kwargs) -> Any:
        return (thread := enter(args, kwargs)) and (thread, _target(args, kwargs))

    def ended(token: Any, result: object) -> None:
        thread, target = token
        leave(thread, result)
        error = sys.exc_info()[1] if result is RAISED else None
        if isinstance(error, RuntimeError) and isinstance(target, str | os.PathLike):
            evidence.failed_to_write(error, os.fsdecode(target))

    probe.wrap(torch.serialization, "save", began, ended)
    probe.replace(torch, "save", torch.serialization.save)
    # TorchScript knows its built-in functions by their ids.
    builtins = torch.jit._builtins._get_builtin_table()  # type: ignore[no-untyped-call]
    builtins[key := id(torch.save)] = "aten::save"
    probe.on_removal(lambda: builtins.pop(key))


@declare("checkpoints by safetensors", "safetensors.torch")
def _safetensors(probe: Probe, module: Any) -> None:
    # Beneath `save_file`, which programs import by name, perhaps before this runs.
    probe.wrap(module, "serialize_file", *as_phase(CHECKPOINT, _is_checkpoint))


def _fabric(probe: Probe, package: Any) -> None:
    # It has `torch.save` write to memory, and writes the file itself.
    probe.wrap(package, "Fabric.save", *as_phase(CHECKPOINT))


for _package in ("lightning.fabric", "lightning_fabric"):  # it is published under two names
    declare("Fabric's checkpoints", _package)(_fabric)


@declare("distributed checkpoints", "torch.distributed.checkpoint")
def _distributed(probe: Probe, module: Any) -> None:
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    probe.wrap(saver, "_save_state_dict", *as_phase(CHECKPOINT))
