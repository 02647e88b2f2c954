"""Optimiser steps, and the gradient norm that clipping computes."""

from typing import Any

from trainstat.integrations.torch.patching import RAISED, Probe
from trainstat.integrations.torch.probes import declare, monitors, thread
from trainstat.tracking.timeline import COMPILE


@declare("optimiser steps", "torch.optim.optimizer")
def _steps(probe: Probe, module: Any) -> None:
    def before(optimizer: object) -> None:
        if thread.inside != COMPILE:
            for monitor in monitors:
                monitor.optimizer_began(optimizer)

    def after(optimizer: object) -> None:
        if thread.inside != COMPILE:
            for monitor in monitors:
                monitor.optimizer_ended(optimizer)

    probe.on_removal(module.register_optimizer_step_pre_hook(probe.hook(before)).remove)
    probe.on_removal(module.register_optimizer_step_post_hook(probe.hook(after)).remove)


@declare("the gradient norm", "torch.nn.utils")
def _clipping(probe: Probe, module: Any) -> None:
    def after(token: object, norm: object) -> None:
        if norm is not RAISED:
            for monitor in monitors:
                monitor.clipped(norm)

    wrapper = probe.wrapper(module.clip_grad_norm_, lambda *_: True, after)
    wrapper.__module__ = module.__name__  # where pickle must find this very function
    probe.replace(module, "clip_grad_norm_", wrapper)
