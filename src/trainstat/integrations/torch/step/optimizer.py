"""Optimiser steps, and the gradient norm that clipping computes."""

import functools
import sys
import weakref
from traceback import walk_stack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainstat.fold.events import Entered, Updated
from trainstat.integrations.torch.patching.dynamo import never_compiled
from trainstat.integrations.torch.patching.private import dispatch_modes
from trainstat.integrations.torch.patching.probe import Probe
from trainstat.integrations.torch.patching.probes import channels, declare, is_traced, monitors
from trainstat.integrations.torch.step import graphs, losses
from trainstat.integrations.torch.step.by_hand import weights
from trainstat.model.phases import COMPILE, OPTIMIZER
from trainstat.runtime import clock, words
from trainstat.tracking.threads import MAX_EVENTS, Thread, local, serial_of

_SLOT = words.slot(OPTIMIZER)


@functools.cache
def _step() -> object:
    """The code that every `step` runs within."""
    return torch.optim.Optimizer.profile_hook_step(print).__code__


def forget_raised(thread: Thread, *, beginning: bool = False) -> None:
    """No hook runs after a step that raises. So count the steps that are still on the stack."""
    code = _step()
    steps = sum(frame.f_code is code for frame, _ in walk_stack(sys._getframe())) - beginning
    thread.stepping = min(thread.stepping, max(steps, 0))
    if not thread.stepping:
        thread.leave(OPTIMIZER, channels)


def _before(optimizer: Any) -> None:
    thread = local.thread
    if thread.stepping:
        forget_raised(thread, beginning=True)
    if thread.stepping:  # one optimiser's step calls another's, or its base class's
        thread.stepping += 1
    elif graphs.capture and graphs.capture.thread is thread:
        graphs.capture.optimizers[serial_of(optimizer)] = None
    elif not (thread.pretends or thread.inside == COMPILE):
        if (dispatch_modes() or not thread.learns) and is_traced():
            return
        for monitor in () if thread.learns else monitors:
            monitor.trains()
        thread.stepping = 1
        thread.enter(OPTIMIZER, channels)


def _after(optimizer: Any) -> None:
    thread = local.thread
    if thread.stepping > 1:
        forget_raised(thread)
    if thread.stepping != 1:
        thread.stepping = max(thread.stepping - 1, 0)
        return
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    plain = rate if type(rate) is float else None
    serial = serial_of(optimizer)
    thread.end(Updated(clock.monotonic(), thread.serial, serial, plain), channels)
    if rate is not plain:
        losses.measure("lr", rate)
    thread.stepping, thread.has_stepped = 0, True
    weights.has_optimizer, weights.before = True, ()
    thread.optimizer = weakref.ref(optimizer), serial


@declare("optimiser steps", "torch.optim.optimizer")
def _steps(probe: Probe, module: Any) -> None:
    before_closely, after_closely = probe.hook(_before), probe.hook(_after)

    def before(optimizer: Any, args: object, kwargs: object) -> None:
        if is_dynamo_compiling():
            return
        thread = local.thread
        if thread.is_usual and not (thread.slot or dispatch_modes()):
            thread.stepping, thread.slot = 1, _SLOT
            thread.word[_SLOT] = now = clock.monotonic()
            entered = Entered(now, thread.serial, OPTIMIZER)
            if mark := thread.mark:
                mark(entered)
            thread.log.append(entered)
        else:
            before_closely(optimizer)

    def after(optimizer: Any, args: object, kwargs: object) -> None:
        if is_dynamo_compiling():
            return
        thread = local.thread
        if (
            (thread.is_usual and thread.stepping == 1 and not thread.open)
            and (thread.optimizer and thread.optimizer[0]() is optimizer)
            and len(thread.log) < MAX_EVENTS
            and (groups := optimizer.param_groups)
            and type(rate := groups[0].get("lr")) is float
        ):
            thread.word[0] = now = clock.monotonic()
            updated = Updated(now, thread.serial, thread.optimizer[1], rate)
            if mark := thread.mark:
                mark(updated)
            thread.log.append(updated)
            thread.stepping, thread.slot, thread.has_stepped = 0, 0, True
        else:
            after_closely(optimizer)

    probe.on_removal(module.register_optimizer_step_pre_hook(never_compiled(before)).remove)
    probe.on_removal(module.register_optimizer_step_post_hook(never_compiled(after)).remove)


@declare("the gradient norm", "torch.nn.utils")
def _clipping(probe: Probe, module: Any) -> None:
    def after(token: object, norm: Any) -> None:
        # The norm of sharded gradients is itself sharded, and would need a collective.
        if type(norm) is torch.Tensor and not norm.is_meta and not is_traced():
            losses.measure("grad_norm", norm)

    probe.wrap(module, "clip_grad_norm_", lambda *_: True, after)
