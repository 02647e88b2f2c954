"""The process's one set of probes, and the logs that they record in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from trainstat.fold.events import Event
from trainstat.integrations.torch.patching.private import (
    dispatch_modes,
    in_backward_pass,
    in_fx_trace,
    in_jit_trace,
)
from trainstat.integrations.torch.patching.probe import RAISED, After, Args, Before, Kwargs, Probe
from trainstat.model.phases import BACKWARD, COMMUNICATION, DATA, FORWARD, OPTIMIZER
from trainstat.runtime import process
from trainstat.store.channel import Channel
from trainstat.tracking.threads import Thread, living, local

monitors: list[Any] = []
channels: list[Channel] = []  # of their logs
_probes: dict[tuple[str, str], Probe] = {}
_faults: list[str] = []  # of the probes that are off for them


def record(event: Event) -> None:
    """For what is no progress. `Thread.record` is for the rest."""
    for channel in channels:
        channel.add(event)


def learner() -> Thread | None:
    return next((thread for thread in [*living.values()] if thread.learns), None)


def acting_for() -> Thread:
    """This thread, unless it is one of autograd's, which work for the one that waits for them."""
    thread = local.thread
    if thread.inside is None and not thread.learns and in_backward_pass() != -1:
        return learner() or thread
    return thread


def is_traced() -> bool:
    """Whether the caller only builds a graph or estimates memory, and so trains nothing."""
    if dispatch_modes():
        keys: Any = torch._C._TorchDispatchModeKey
        if any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY)):
            return True
    return bool(in_jit_trace() or in_fx_trace() or is_compiling())


def is_imaginary(tensor: Any) -> bool:
    """Whether this is a meta or a fake tensor, which has a shape and no values."""
    return bool(tensor.is_meta or type(tensor).__name__ == "FakeTensor")


def as_phase(
    phase: str, when: Callable[[Args, Kwargs], bool] | None = None
) -> tuple[Before, After]:
    """The two halves of a probe that counts a function's time as a phase."""
    waits = phase == COMMUNICATION

    def before(args: Args, kwargs: Kwargs) -> Thread | None:
        if when and not when(args, kwargs):
            return None
        (thread := acting_for()).enter(phase, channels)
        thread.waits += waits
        return thread

    def after(thread: Thread, result: object) -> None:
        thread.waits -= waits
        thread.leave(phase, channels, failed=result is RAISED)

    return before, after


def declare(subject: str, module: str) -> Callable[[Callable[[Probe, Any], None]], None]:
    """Decorates the function that wraps parts of `module`."""

    def add(install: Callable[[Probe, Any], None]) -> None:
        probe = _probes[subject, module] = Probe(subject, module, install, _complain, _recover)
        if monitors:
            probe.turn_on()

    return add


def forget_learner() -> None:
    """So that the next backward pass is looked at closely, as a first one is."""
    for thread in [*living.values()]:
        thread.learns, thread.device, thread.is_usual = False, None, False


def allow_usual_steps(thread: Thread, *, allowed: bool) -> None:
    thread.is_usual = False
    if allowed and len(channels) == 1 and not _faults:
        thread.log, thread.is_usual = channels[0].items, True


def attach(monitor: Any) -> None:
    monitors.append(monitor)
    channels.append(monitor.log.channel)
    forget_learner()
    _faults.clear()
    for probe in [*_probes.values()]:
        probe.turn_on()


def detach(monitor: Any) -> None:
    if monitor in monitors:
        monitors.remove(monitor)
        channels.remove(monitor.log.channel)
    forget_learner()
    if not monitors:
        for probe in reversed(_probes.values()):
            probe.turn_off()


def _complain(message: str) -> None:
    _faults.append(message)
    for thread in [*living.values()]:
        thread.is_usual = False
    for monitor in monitors:
        monitor.store.faults.report("integration", message)


def _recover() -> None:
    thread = local.thread
    thread.inside, thread.call, thread.waits, thread.stepping = None, None, 0, 0
    thread.open.clear()
    for phase in (COMMUNICATION, BACKWARD, FORWARD, OPTIMIZER, DATA):
        thread.leave(phase, channels)


def _forget_in_child() -> None:
    monitors.clear()
    channels.clear()
    local.thread.mark, local.thread.is_usual = None, False
    _recover()


process.in_forked_child(_forget_in_child)
