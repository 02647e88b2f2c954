"""Following Dynamo's callback, to know when a thread is within a compiled function."""

import functools
import sys
from typing import Any

from trainstat.integrations.torch.flops.watch import KEY, Watch, drop_key, here
from trainstat.integrations.torch.patching.dynamo import (
    ASKED_BY_COMPILED,
    never_compiled,
    skip_frame,
)
from trainstat.integrations.torch.patching.probe import Probe
from trainstat.integrations.torch.patching.probes import declare


@declare("FLOPs around compiled code", "torch._dynamo.eval_frame")
def _compiled_code(probe: Probe, module: Any) -> None:
    """Each `zero_grad` sets Dynamo's callback too, so wait until a compiled function is called."""
    waiting = [module]

    def called(*_: object) -> None:
        if waiting:
            drop_key()
            _follow_callback(probe, waiting.pop())

    if KEY is None:
        return
    if hasattr(module, ASKED_BY_COMPILED):
        probe.wrap(module, ASKED_BY_COMPILED, called)
    else:
        _follow_callback(probe, module)


def _follow_callback(probe: Probe, module: Any) -> None:
    """A compiled function clears Dynamo's callback, saves the thread's keys and sets its callback.

    At its end, the same frame sets the former callback.
    """
    name = "_maybe_set_eval_frame" if hasattr(module, "_maybe_set_eval_frame") else "set_eval_frame"
    set_callback, clear_callback = getattr(module, name), getattr(module, "set_eval_frame", None)
    update = probe.hook(Watch.update)

    @functools.wraps(clear_callback or set_callback)
    def clearing(callback: Any) -> Any:
        drop_key()
        return clear_callback(callback)  # type: ignore[misc]

    @functools.wraps(set_callback)
    def setting(callback: Any) -> Any:
        watch, caller = here.watch, id(sys._getframe(1))
        if callback is None and not (watch.in_compiled or watch.is_open or Watch.backward):
            return set_callback(callback)
        if watch.in_compiled == caller:
            watch.in_compiled = 0
        elif callback is not None:
            watch.in_compiled = watch.in_compiled or caller
        if callback is not None:
            update(watch)  # or Dynamo would compile the tracer
            return set_callback(callback)
        former = set_callback(callback)  # which in some versions calls `clearing`
        update(watch)
        return former

    never_compiled(type(here).__init__)
    if clear_callback:
        probe.replace(module, "set_eval_frame", skip_frame(clearing))
    probe.replace(module, name, skip_frame(setting))
