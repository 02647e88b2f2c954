"""Optimiser steps, and the gradient norm that clipping computes."""

import sys
from traceback import walk_stack
from typing import Any

import torch

from trainstat.fold.events import Updated
from trainstat.integrations.torch.patching.probe import Probe
from trainstat.integrations.torch.patching.probes import (
    Learner,
    declare,
    enter,
    in_backward_pass,
    is_imaginary,
    is_traced,
    leave,
    monitors,
    record,
)
from trainstat.integrations.torch.polls.device import timer
from trainstat.integrations.torch.step import by_hand, losses
from trainstat.model.phases import COMPILE, OPTIMIZER
from trainstat.tracking.threads import Thread, local, serial_of

_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # what every `step` runs within


def forget_raised(thread: Thread, *, beginning: bool = False) -> None:
    """No hook runs after a step that raises. So count the steps that are still on the stack."""
    frames = walk_stack(sys._getframe())
    steps = sum(frame.f_code is _STEP for frame, _ in frames) - beginning
    thread.stepping = min(thread.stepping, max(steps, 0))
    if not thread.stepping:
        leave(thread, OPTIMIZER)


@declare("optimiser steps", "torch.optim.optimizer")
def _steps(probe: Probe, module: Any) -> None:
    def before(optimizer: Any) -> None:
        thread = local.thread
        if thread.stepping:
            forget_raised(thread, beginning=True)
        if thread.stepping:  # one optimiser's step calls another's, or its base class's
            thread.stepping += 1
        elif thread.inside != COMPILE and not is_traced() and _is_real(optimizer):
            if Learner.is_awaited and in_backward_pass() == -1:
                Learner.is_awaited = False
                for monitor in monitors:
                    monitor.trains()
            thread.stepping = 1
            enter(thread, OPTIMIZER)

    def after(optimizer: Any) -> None:
        thread = local.thread
        if thread.stepping > 1:
            forget_raised(thread)
        if thread.stepping != 1:
            thread.stepping = max(thread.stepping - 1, 0)
            return
        thread.stepping = 0
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        plain = rate if type(rate) is float else None
        record(Updated(thread.leave(OPTIMIZER), thread.serial, serial_of(optimizer), plain))
        if rate is not plain:
            losses.measure("lr", rate)
        by_hand.weights.has_optimizer = by_hand.weights.has_stepped = True
        timer.updated()

    probe.on_removal(module.register_optimizer_step_pre_hook(probe.hook(before)).remove)
    probe.on_removal(module.register_optimizer_step_post_hook(probe.hook(after)).remove)


def _is_real(optimizer: Any) -> bool:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            return not is_imaginary(weight)
    return True


@declare("the gradient norm", "torch.nn.utils")
def _clipping(probe: Probe, module: Any) -> None:
    def after(token: object, norm: Any) -> None:
        # The norm of sharded gradients is itself sharded, and would need a collective.
        if type(norm) is torch.Tensor and not norm.is_meta and not is_traced():
            losses.measure("grad_norm", norm)

    probe.wrap(module, "clip_grad_norm_", lambda *_: True, after)
