"""The backward pass, and DDP's wait at its end."""

import sys
from typing import Any

import torch

from trainstat.fold.events import Backward, BackwardEnded
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import (
    Learner,
    as_phase,
    declare,
    enter,
    in_backward_pass,
    is_imaginary,
    is_traced,
    leave,
    monitors,
    poll,
    record,
)
from trainstat.integrations.torch.polls.device import timer
from trainstat.integrations.torch.step import by_hand, forward, losses, optimizer
from trainstat.model.phases import BACKWARD, COMMUNICATION, COMPILE, FORWARD
from trainstat.tracking.threads import Thread, blame, local


class _Ddp:
    is_used = False


def learns(thread: Thread, loss: Any) -> None:
    """Record the start of a backward pass that is for the weights."""
    if thread.inside == FORWARD:
        forward.found_trainer(thread)
    if thread is not Learner.thread or Learner.is_awaited:
        Learner.thread, Learner.is_awaited = thread, False
        for monitor in monitors:
            monitor.trains()
    by_hand.weights.look(thread)
    value, ticket = (None, 0) if loss is None else losses.read(loss)
    record(Backward(thread.enter(BACKWARD), thread.serial, value, ticket))


def _is_for_weights(args: Args) -> bool:
    """Of `torch.autograd.grad`. A graph of the gradients, or those of an input, serve a loss."""
    _, _, _, create_graph, inputs = args[:5]
    return not create_graph and any(isinstance(each, torch.nn.Parameter) for each in inputs)


@declare("backward passes", "torch")
def _engine(probe: Probe, _: object) -> None:
    def own_work_done(*_: object) -> None:
        if (thread := Learner.thread) and thread.inside == BACKWARD:
            thread.waits = 1
            enter(thread, COMMUNICATION)

    # Final callbacks run in order. One that is queued from the loss comes before DDP's, which
    # waits for the other ranks' gradients.
    last = probe.hook(own_work_done)
    engine: Any = torch.autograd.Variable._execution_engine
    first = probe.hook(lambda *_: engine.queue_callback(last))

    def before(args: Args, kwargs: Kwargs) -> Any:
        thread, roots = local.thread, args[0]
        if thread.inside in (BACKWARD, COMPILE) or in_backward_pass() != -1 or is_traced():
            return None  # a pass within a pass is a part of it, on whichever thread
        root, hook = roots[0] if roots else None, None
        if isinstance(root, torch.Tensor):
            if is_imaginary(root):
                return None
            if root.device != Learner.device:
                _runs_on(root.device)
        if thread.stepping:
            optimizer.forget_raised(thread)
        accumulates = kwargs["accumulate_grad"]  # false for `torch.autograd.grad`
        trains = (accumulates or _is_for_weights(args)) and thread.microbatches == 1
        if trains:
            learns(thread, losses.of(thread, roots) if accumulates or not args[2] else None)
        else:
            enter(thread, BACKWARD)
        if accumulates and _Ddp.is_used and not _autograd_is_compiled():
            node = getattr(root, "grad_fn", None)
            hook = node and node.register_prehook(first)
        inside, thread.inside = thread.inside, BACKWARD
        return thread, inside, hook, trains

    def after(token: Any, result: object) -> None:
        thread, thread.inside, hook, trains = token
        if hook:
            hook.remove()
            if thread.waits:
                thread.waits = 0
                leave(thread, COMMUNICATION, result)
        if not trains:
            return leave(thread, BACKWARD, result)
        record(BackwardEnded(now := thread.leave(BACKWARD), thread.serial))
        if result is RAISED:
            blame(sys.exc_info()[1], BACKWARD)
        if not by_hand.weights.has_optimizer:  # a compiled one is never seen
            timer.updated()
        return poll(now)

    probe.wrap(torch.autograd, "_engine_run_backward", before, after)


def _runs_on(device: Any) -> None:
    Learner.device = device
    for monitor in monitors:
        if device.type == "cuda":
            timer.name(monitor.store, device)
        elif device.type != "cpu":
            monitor.store.faults.warn(f"forward time is not measured on {device.type} devices")


def _autograd_is_compiled() -> bool:
    """Compiled autograd would make a hook of ours part of its graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


@declare("DDP's waiting", "torch.distributed")
def _ddp(probe: Probe, distributed: Any) -> None:
    def used(args: Args, kwargs: Kwargs) -> bool:
        _Ddp.is_used = True
        return True

    if distributed.is_available():
        # DDP calls this before each forward pass. Once, it agrees on buckets with the other ranks.
        probe.wrap_native(distributed.Reducer, "_rebuild_buckets", *as_phase(COMMUNICATION, used))
