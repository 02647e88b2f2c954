"""The process's one set of probes, and the monitors that they report to.

`sites` holds the places that are wrapped. What happens there is told to every monitor.
"""

import threading
from collections.abc import Callable
from typing import Any

from trainstat.integrations.torch.patching import After, Args, Before, Kwargs, Probe
from trainstat.runtime import process

monitors: list[Any] = []
_probes: dict[tuple[str, str], Probe] = {}


class _Thread(threading.local):
    # The phase that the outermost open probe began. A module that is called while a batch is
    # loaded, or again during the backward pass, is part of that and no forward pass.
    inside: str | None = None


thread = _Thread()


def declare(subject: str, module: str) -> Callable[[Callable[[Probe, Any], None]], None]:
    """Decorates the function that wraps parts of `module`."""

    def add(install: Callable[[Probe, Any], None]) -> None:
        probe = _probes[subject, module] = Probe(subject, module, install, _complain, _recover)
        if monitors:
            probe.turn_on()

    return add


def attach(monitor: object) -> None:
    monitors.append(monitor)
    for probe in [*_probes.values()]:
        probe.turn_on()


def detach(monitor: object) -> None:
    if monitor in monitors:
        monitors.remove(monitor)
    if not monitors:
        for probe in reversed(_probes.values()):
            probe.turn_off()


def as_phase(
    phase: str, when: Callable[[Args, Kwargs], bool] | None = None
) -> tuple[Before, After]:
    """The two halves of a probe that counts a function's time as a phase."""

    def before(args: Args, kwargs: Kwargs) -> bool | None:
        if when and not when(args, kwargs):
            return None
        for monitor in monitors:
            monitor.enter(phase)
        return True

    def after(token: object, result: object) -> None:
        for monitor in monitors:
            monitor.timeline.leave(phase)

    return before, after


def _complain(message: str) -> None:
    for monitor in monitors:
        monitor.store.faults.report("integration", message)


def _recover() -> None:
    thread.inside = None
    for monitor in monitors:
        monitor.leave_probes()


def _forget_in_child() -> None:
    monitors.clear()
    thread.inside = None


process.in_forked_child(_forget_in_child)
