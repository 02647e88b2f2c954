"""The loss that a backward pass starts from, before any scaling, and what it was divided by."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainstat.fold.events import Arrived, Measured
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import declare, monitors, record
from trainstat.integrations.torch.step import divisors
from trainstat.runtime import clock
from trainstat.tracking.threads import Thread, living, local, serials

_SCALE = "trainstat's scale"  # kept on the node of a scaled tensor, and so freed with it
_MAX_NODES = 32  # between a scaled loss and what the backward pass starts from
# In `thread.loss`, it says that the root is not the loss as it is, and so needs a close look.
_DIVIDED = object()

scaler_is_used = False
_is_pending = False  # it has scaled something since the last backward pass
_accelerate_divides = False
_divisors: tuple[float, ...] = ()  # of the latest loss that `of` has seen


def reset() -> None:
    """Forget how earlier losses were scaled and divided."""
    global scaler_is_used, _is_pending, _divisors
    scaler_is_used, _is_pending, _divisors = False, False, ()
    for thread in [*living.values()]:
        thread.loss = None


def of(thread: Thread, roots: Sequence[Any]) -> Any:
    """The tensor with the loss, or None. Of several roots, their sum is differentiated."""
    global _is_pending, _divisors
    if thread.loss is not None and thread.loss is not _DIVIDED:
        _divisors = () if _accelerate_divides else divisors.of([thread.loss])
        return thread.loss
    for root in roots:
        if not isinstance(root, torch.Tensor) or root.numel() != 1:
            return None  # a pipeline stage starts from its activations, which are no loss
    was_divided, _divisors = _divisors, divisors.of(roots)
    if thread.device:
        thread.loss = None
    elif _divisors and was_divided and not thread.has_stepped:  # the loop accumulates
        thread.loss = _DIVIDED
    if len(roots) == 1 and not scaler_is_used:
        return roots[0]
    is_pending, _is_pending = _is_pending, False
    scales = [_scale_of(root) for root in roots]
    if not roots or (is_pending and any(scale is None for scale in scales)):
        return None
    if any(type(root) is not torch.Tensor for root in roots) and len(roots) > 1:
        return None  # adding sharded tensors can start a collective
    pairs = zip(roots, scales, strict=True)
    parts = [root.detach() if scale is None else root.detach() / scale for root, scale in pairs]
    return sum(parts[1:], parts[0])


def read(loss: Any) -> tuple[float | None, int, tuple[float, ...]]:
    """The value, or else the ticket with which it will arrive; and its divisors."""
    if type(loss) is torch.Tensor and loss.is_cpu:
        return float(loss.item()), 0, _divisors
    ticket = next(serials)
    values: list[float] = []
    waits = False

    def deliver(value: float) -> None:
        if waits:
            record(Arrived(clock.monotonic(), 0, ticket, value))
        else:
            values.append(value)

    waits = _read("loss", loss, deliver) and not values
    return (values[0] if values else None), ticket if waits else 0, _divisors


def measure(key: str, value: Any) -> None:
    _read(key, value, lambda number: record(Measured(clock.monotonic(), 0, key, number)))


def _read(key: str, value: Any, deliver: Callable[[float], None]) -> bool:
    """Whether the value is delivered, now or later. Nothing is copied that nobody would show."""
    monitor = next((each for each in monitors if each.finds_loops or each.has_framework), None)
    return monitor is not None and bool(monitor.scalars.try_to_read(key, value, deliver))


def _scale_of(root: Any) -> Any:
    nodes = [root.grad_fn]
    for node in nodes:
        if node is not None:
            if _SCALE in node.metadata:
                return node.metadata[_SCALE]
            if len(nodes) < _MAX_NODES:
                nodes += [following for following, _ in node.next_functions]
    return None


@declare("the loss under GradScaler", "torch.amp.grad_scaler")
def _scaler(probe: Probe, module: Any) -> None:
    def scaled(scaler: Any, result: Any) -> None:
        global scaler_is_used, _is_pending
        if result is not RAISED and scaler._scale is not None:
            scaler_is_used = _is_pending = True
            local.thread.loss_is_root = False
            for tensor in result if isinstance(result, list | tuple) else [result]:
                if node := getattr(tensor, "grad_fn", None):
                    node.metadata[_SCALE] = scaler._scale.to(tensor.device, non_blocking=True)

    probe.wrap(module, "GradScaler.scale", lambda args, kwargs: args[0], scaled)


@declare("the loss under Accelerate", "accelerate.accelerator")
def _accelerate(probe: Probe, module: Any) -> None:
    def before(args: Args, kwargs: Kwargs) -> Thread | None:
        global _accelerate_divides
        _accelerate_divides = args[0].gradient_accumulation_steps > 1
        loss = args[1] if len(args) > 1 else kwargs.get("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return None
        local.thread.loss = loss  # Accelerate divides it among the accumulated batches
        local.thread.loss_is_root = False
        return local.thread

    def after(thread: Thread, result: object) -> None:
        thread.loss = None

    probe.wrap(module, "Accelerator.backward", before, after)
