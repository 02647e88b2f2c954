"""The backward pass, and DDP's wait at its end."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainstat.fold.events import Backward, BackwardEnded
from trainstat.integrations.torch.flops import callback, compiled, passes  # noqa: F401 (probes)
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.patching.private import in_backward_pass
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import as_phase, channels, declare, monitors
from trainstat.integrations.torch.polls import device as gpu
from trainstat.integrations.torch.step import by_hand, forward, graphs, losses, models, optimizer
from trainstat.integrations.torch.step.usual_importlib_bootstrap import differentiating
from trainstat.model.phases import BACKWARD, COMMUNICATION, COMPILE, FORWARD
from trainstat.runtime import clock
from trainstat.tracking.collectives import collectives
from trainstat.tracking.threads import Thread, blame, local

_ddp_is_used = False
_reduces: list[str] = []  # the groups in which DDP will average the next pass's gradients


@declare("backward passes", "torch")
def _engine(probe: Probe, _: object) -> None:
    def own_work_done(*_: object) -> None:
        if (thread := probes.learner()) and thread.inside == BACKWARD:
            thread.waits = 1
            thread.enter(COMMUNICATION, channels)

    # Final callbacks run in order. One that is queued from the loss comes before DDP's, which
    # waits for the other ranks' gradients.
    last = probe.hook(own_work_done)
    engine: Any = torch.autograd.Variable._execution_engine
    first = probe.hook(lambda *_: engine.queue_callback(last))

    def before(args: Args, kwargs: Kwargs) -> Any:
        thread, roots, hook = local.thread, args[0], None
        root, accumulates = roots[0] if roots else None, kwargs["accumulate_grad"]
        is_known = thread.is_usual and thread.key in thread.flops
        if (trains := _look_closely(thread, root, args, accumulates=accumulates)) is None:
            return None
        thread.loss_is_root = not (_ddp_is_used or losses.scaler_is_used or thread.loss is not None)
        if _ddp_is_used and accumulates and not _autograd_is_compiled():
            node = getattr(root, "grad_fn", None)
            hook = node and node.register_prehook(first)
        while _reduces and accumulates:
            collectives.entered(thread, _reduces.pop(), "DDP's all_reduce")
        inside, thread.inside = thread.inside, BACKWARD
        if is_known and accumulates and thread.is_usual:  # as on the short way
            count, thread.key = thread.flops[thread.key], 0
        else:
            count = passes.backward_began(args, trains=trains, is_compiled=_autograd_is_compiled())
        return thread, inside, hook, trains, count

    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    closely = probe.wrapper(original, before, ended)
    usually = differentiating(original, closely, probe.guarded(ended))
    probe.replace(torch.autograd, "_engine_run_backward", usually)


def reset() -> None:
    """So that what one job did does not keep the next in this process off the short way."""
    global _ddp_is_used
    _ddp_is_used = False
    losses.reset()


def ended(token: Any, result: object) -> None:
    thread, thread.inside, hook, trains, flops = token
    if hook:
        hook.remove()
        if thread.waits:
            thread.waits = 0
            thread.leave(COMMUNICATION, channels, failed=result is RAISED)
    if type(flops) is tuple:  # from a close look, which has yet to count them
        flops = passes.backward_ended(flops, trains=trains, failed=result is RAISED)
    if thread.key and passes.why_stopped(thread):  # from forms that were seen before it stopped
        thread.key = 0
        models.forget_forms()
    if trains or flops:
        flops = flops or passes.why_stopped(thread)
        thread.end(BackwardEnded(now := clock.monotonic(), thread.serial, flops), channels)
        if now >= thread.next_poll and result is not RAISED:
            thread.poll(now)
    else:
        thread.leave(BACKWARD, channels)
    if result is RAISED:
        blame(BACKWARD)


def learns(thread: Thread, loss: Any) -> None:
    """Record the start of a backward pass that is for the weights."""
    if thread.inside == FORWARD:
        forward.found_trainer(thread)
    by_hand.weights.look(thread)
    facts = () if loss is None else losses.read(loss)
    thread.begin(BACKWARD, Backward(clock.monotonic(), thread.serial, *facts), channels)


def _look_closely(thread: Thread, root: Any, args: Args, *, accumulates: bool) -> bool | None:
    """Record the start of a pass, and return whether it trains. None: it is not measured."""
    if in_backward_pass() != -1:
        passes.nested_backward_began(args[0])
        return None  # a pass within a pass is a part of it, on whichever thread
    if graphs.capture and graphs.capture.thread is thread and accumulates:
        is_plain = not (losses.scaler_is_used or args[0][1:])  # else it would add to the graph
        loss = losses.of(thread, args[0]) if is_plain or thread.loss is not None else None
        graphs.capture.losses.append(None if loss is None else loss.detach())
    if thread.inside in (BACKWARD, COMPILE):
        return None
    thread.pretends = probes.is_traced() or (isinstance(root, Tensor) and probes.is_imaginary(root))
    if thread.pretends:
        thread.has_stepped = thread.is_usual = False
        return None
    if thread.stepping:
        optimizer.forget_raised(thread)
    roots, _, keeps_graph, makes_graph, inputs = args[:5]
    # With `torch.autograd.grad`, a graph of the gradients or those of an input serve a loss.
    for_weights = not makes_graph and any(isinstance(x, torch.nn.Parameter) for x in inputs or ())
    if (accumulates or for_weights) and not thread.learns:
        probes.forget_learner()
        thread.learns = True
        for monitor in monitors:
            monitor.trains()
    if isinstance(root, Tensor) and thread.learns:
        _runs_on(thread, None if root.device.type == "cpu" else root.device)
    is_timed = thread.mark is not None or not thread.device
    is_usual = thread.learns and is_timed and thread.microbatches == 1
    probes.allow_usual_steps(thread, allowed=is_usual)
    if (accumulates or for_weights) and thread.microbatches == 1:
        learns(thread, losses.of(thread, roots) if accumulates or not keeps_graph else None)
        return True
    thread.enter(BACKWARD, channels)
    return False


def _runs_on(thread: Thread, device: Any) -> None:
    is_new, thread.device = device != thread.device, device
    if device and device.type == "cuda":
        if is_new:
            gpu.name(device)
        gpu.follower.follow(thread, device)
    elif device and is_new:
        for monitor in monitors:
            monitor.store.faults.warn(f"forward time is not measured on {device.type} devices")


def _autograd_is_compiled() -> bool:
    """Compiled autograd would make a hook of ours part of its graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


@declare("DDP's waiting", "torch.distributed")
def _ddp(probe: Probe, distributed: Any) -> None:
    def used(args: Args, kwargs: Kwargs) -> bool:
        global _ddp_is_used
        _ddp_is_used, local.thread.loss_is_root = True, False
        return True

    if distributed.is_available():
        # DDP calls this before each forward pass. Once, it agrees on buckets with the other ranks.
        probe.wrap_native(distributed.Reducer, "_rebuild_buckets", *as_phase(COMMUNICATION, used))


@declare("DDP's collectives", "torch.nn.parallel.distributed")
def _ddp_collectives(probe: Probe, module: Any) -> None:
    def called(args: Args, kwargs: Kwargs) -> None:
        ddp = args[0]
        if ddp.require_backward_grad_sync and torch.is_grad_enabled():
            with suppress(AttributeError, RuntimeError):  # a group made by hand has no name
                if (group := ddp.process_group.group_name) not in _reduces:
                    _reduces.append(group)

    probe.wrap(module, "DistributedDataParallel._post_forward", called)
