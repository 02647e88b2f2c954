"""The forward pass: the outermost call of any module."""

import functools
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainstat.integrations.torch.dynamo import skip_frame
from trainstat.integrations.torch.patching import Args, Kwargs, Probe
from trainstat.integrations.torch.probes import declare, monitors, thread
from trainstat.tracking.timeline import FORWARD

# The ids of the models that a monitor watches, which may be called from within another module.
watched: set[int] = set()


def began(args: Args, kwargs: Kwargs) -> Any:
    """The first of `args` is the module."""
    inside = thread.inside
    # `torch.export` calls modules too, on fake tensors.
    if (inside and inside != FORWARD) or torch.compiler.is_compiling():
        return None
    calls = []
    for monitor in monitors:
        calls.append((monitor, monitor.forward_began(args[0], args[1:], kwargs, not inside)))
    thread.inside = FORWARD
    return inside, calls


def ended(token: Any, result: object) -> None:
    thread.inside, calls = token
    for monitor, call in calls:
        if call and monitor in monitors:
            monitor.forward_ended(call, result)


@declare("forward passes", "torch")
def _modules(probe: Probe, _: object) -> None:
    original = torch.nn.Module.__call__
    measured = probe.wrapper(original, began, ended)

    # All that PyTorch's own `__call__` does is to choose one of these two.
    names = getattr(getattr(original, "__code__", None), "co_names", None)
    is_usual = names == ("_compiled_call_impl", "_call_impl")

    # Runs for every layer. For an inner one it replaces the original's frame, and so adds none.
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if not thread.inside or id(self) in watched:
            return measured(self, *args, **kwargs)
        if is_usual and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    probe.replace(torch.nn.Module, "__call__", skip_frame(call))
    _tell_dynamo(original, call)
    probe.on_removal(lambda: _tell_dynamo(call, original))


def _tell_dynamo(old: object, new: object) -> None:
    """Dynamo goes straight to `forward` only while `__call__` is what it saw when imported."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        module: Any = sys.modules.get(name)
        if getattr(module, "unpatched_nn_module_call", None) is old:
            module.unpatched_nn_module_call = new
