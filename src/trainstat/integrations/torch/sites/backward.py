"""The backward pass, the loss that it starts from, and DDP's wait at its end."""

import sys
from typing import Any

import torch

from trainstat.integrations.torch.patching import Args, Kwargs, Probe
from trainstat.integrations.torch.probes import as_phase, declare, monitors, thread
from trainstat.tracking.timeline import BACKWARD, COMPILE, WAITING


class _Coming:
    """What is known of the next backward pass."""

    unscaled_loss: Any = None
    reduces_gradients = False


@declare("backward passes", "torch")
def _engine(probe: Probe, _: object) -> None:
    def own_work_done(*_: object) -> None:
        for monitor in monitors:
            monitor.gradients_awaited()

    # Final callbacks run in order. One that is queued from the loss comes before DDP's, which
    # waits for the other ranks' gradients.
    last = probe.hook(own_work_done)
    engine: Any = torch.autograd.Variable._execution_engine
    first = probe.hook(lambda *_: engine.queue_callback(last))

    def before(args: Args, kwargs: Kwargs) -> Any:
        inside = thread.inside
        if inside in (BACKWARD, COMPILE) or not monitors or torch.compiler.is_compiling():
            return None
        root, hook = args[0][0] if args[0] else None, None
        loss, _Coming.unscaled_loss = _Coming.unscaled_loss, None
        trains = kwargs["accumulate_grad"]  # false for `torch.autograd.grad`
        if trains and _Coming.reduces_gradients and not _autograd_is_compiled():
            node = getattr(root, "grad_fn", None)
            hook = node and node.register_prehook(first)
        for monitor in monitors:
            monitor.backward_began(root if loss is None else loss, trains)
        thread.inside = BACKWARD
        return inside, hook, trains

    def after(token: Any, result: object) -> None:
        thread.inside, hook, trains = token
        if hook:
            hook.remove()
        for monitor in monitors:
            monitor.backward_ended(waited=bool(hook), trains=trains)

    probe.wrap(torch.autograd, "_engine_run_backward", before, after)


def _autograd_is_compiled() -> bool:
    """Compiled autograd would make a hook of ours part of its graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def _note_loss(args: Args, kwargs: Kwargs) -> None:
    """Keep the unscaled loss. Accelerate calls GradScaler, so the first call counts."""
    loss = args[1] if len(args) > 1 else kwargs.get("loss", kwargs.get("outputs"))
    if _Coming.unscaled_loss is None and monitors and getattr(loss, "requires_grad", False):
        _Coming.unscaled_loss = loss.detach()  # type: ignore[union-attr]


@declare("the loss under GradScaler", "torch.amp.grad_scaler")
def _scaler(probe: Probe, module: Any) -> None:
    probe.wrap(module, "GradScaler.scale", _note_loss)


@declare("the loss under Accelerate", "accelerate.accelerator")
def _accelerate(probe: Probe, module: Any) -> None:
    probe.wrap(module, "Accelerator.backward", _note_loss)


@declare("DDP's waiting", "torch.distributed")
def _ddp(probe: Probe, distributed: Any) -> None:
    def used(args: Args, kwargs: Kwargs) -> bool:
        _Coming.reduces_gradients = True
        return True

    if distributed.is_available():
        # DDP calls this before each forward pass. Once, it agrees on buckets with the other ranks.
        probe.wrap_native(distributed.Reducer, "_rebuild_buckets", *as_phase(WAITING, used))
