"""The process's one set of probes, and the logs that they record in."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling
from torch.fx import _symbolic_trace

from trainstat.fold.events import Entered, Event, Left
from trainstat.integrations.torch.patching.probe import RAISED, After, Args, Before, Kwargs, Probe
from trainstat.model.phases import BACKWARD, COMMUNICATION, DATA, FORWARD, OPTIMIZER
from trainstat.runtime import process
from trainstat.tracking.log import Log
from trainstat.tracking.threads import Thread, blame, local

monitors: list[Any] = []
logs: list[Log] = []
_probes: dict[tuple[str, str], Probe] = {}
in_backward_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside of one


class Learner:
    """What the latest backward pass has shown."""

    thread: Thread | None = None
    device: Any = None  # where the loss was
    is_awaited = False  # a monitor wants to hear of the next one


def record(event: Event) -> None:
    for log in logs:
        items = log.channel.items  # `log.add`, without a call that would find cold caches
        items.append(event)
        if len(items) > log.channel.limit:
            log.channel.fold()


def enter(thread: Thread, phase: str) -> None:
    record(Entered(thread.enter(phase), thread.serial, phase))


def leave(thread: Thread, phase: str, result: object = None) -> None:
    record(Left(thread.leave(phase), thread.serial, phase))
    if result is RAISED:
        blame(sys.exc_info()[1], phase)


def poll(now: float) -> None:
    for log in logs:
        if now >= log.next_poll:
            log.poll(now)


def acting_for() -> Thread:
    """This thread, unless it is one of autograd's, which work for the one that waits for them."""
    thread = local.thread
    if thread.inside is None and in_backward_pass() != -1:
        return Learner.thread or thread
    return thread


def is_traced() -> bool:
    """Whether the caller only builds a graph or estimates memory, and so trains nothing."""
    if _len_torch_dispatch_stack():
        keys: Any = torch._C._TorchDispatchModeKey
        if any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY)):
            return True
    return _is_tracing() or _symbolic_trace._is_fx_tracing_flag or is_compiling()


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
        enter(thread := acting_for(), phase)
        thread.waits += waits
        return thread

    def after(thread: Thread, result: object) -> None:
        thread.waits -= waits
        leave(thread, phase, result)

    return before, after


def declare(subject: str, module: str) -> Callable[[Callable[[Probe, Any], None]], None]:
    """Decorates the function that wraps parts of `module`."""

    def add(install: Callable[[Probe, Any], None]) -> None:
        probe = _probes[subject, module] = Probe(subject, module, install, _complain, _recover)
        if monitors:
            probe.turn_on()

    return add


def attach(monitor: Any) -> None:
    monitors.append(monitor)
    logs.append(monitor.log)
    for probe in [*_probes.values()]:
        probe.turn_on()


def detach(monitor: Any) -> None:
    if monitor in monitors:
        monitors.remove(monitor)
        logs.remove(monitor.log)
    if not monitors:
        Learner.thread = Learner.device = None
        for probe in reversed(_probes.values()):
            probe.turn_off()


def _complain(message: str) -> None:
    for monitor in monitors:
        monitor.store.faults.report("integration", message)


def _recover() -> None:
    thread = local.thread
    thread.inside, thread.call, thread.waits, thread.stepping = None, None, 0, 0
    for phase in (COMMUNICATION, BACKWARD, FORWARD, OPTIMIZER, DATA):
        leave(thread, phase)


def _forget_in_child() -> None:
    monitors.clear()
    logs.clear()
    Learner.thread = Learner.device = local.thread.sample = None
    _recover()


process.in_forked_child(_forget_in_child)
