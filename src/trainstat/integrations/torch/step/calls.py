"""`Module.__call__`: the short way for a call of a form that it has seen, or else `forward`."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from trainstat.fold.events import Called, Event, Returned
from trainstat.integrations.torch.patching.dynamo import never_compiled, skip_frame
from trainstat.integrations.torch.patching.like_importlib_bootstrap import call_module
from trainstat.integrations.torch.patching.private import (
    dispatch_modes,
    in_jit_trace,
    in_torch_func,
)
from trainstat.integrations.torch.patching.probe import RAISED, Probe
from trainstat.integrations.torch.patching.probes import declare
from trainstat.integrations.torch.step import forms
from trainstat.integrations.torch.step.forward import began, ended
from trainstat.integrations.torch.step.models import known
from trainstat.model.phases import FORWARD
from trainstat.runtime import clock, words
from trainstat.tracking.threads import MAX_EVENTS, local

_SLOT = words.slot(FORWARD)


@declare("forward passes", "torch")
def _modules(probe: Probe, _: object) -> None:
    original = torch.nn.Module.__call__

    # All that PyTorch's own `__call__` does is to choose one of these two.
    names = getattr(getattr(original, "__code__", None), "co_names", None)
    only_chooses = names == ("_compiled_call_impl", "_call_impl")
    measured = probe.wrapper(skip_frame(call_module) if only_chooses else original, began, ended)
    finish, form_of = probe.guarded(ended), never_compiled(forms.form_of)
    tell = probe.guarded(lambda listener, call: listener(*call))

    # Runs for every layer. It stands in for the original's frame, and so adds none to the stack.
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        thread = local.thread
        if thread.curious or self._compiled_call_impl is not None:
            return measured(self, *args, **kwargs)
        if thread.inside:
            return self._call_impl(*args, **kwargs)
        model = thread.is_usual and not thread.slot and known.get(id(self))
        if not (model and model.seen):
            return measured(self, *args, **kwargs)
        grad, training = is_grad_enabled(), getattr(model.module(), "training", False)
        if kwargs or len(args) != 1 or type(only := args[0]) is not Tensor:
            seen = model.seen.get(form_of(training, args, kwargs))
        elif not (  # `form_of`, without its frame
            (only.is_meta or only.is_nested or dispatch_modes())
            or (in_jit_trace() or in_torch_func())
        ):
            seen = model.seen.get((grad, training, only.shape, only.requires_grad))
        else:
            seen = None
        if seen is None:
            return measured(self, *args, **kwargs)
        if model.on_call:
            tell(model.on_call, (model.module(), args, kwargs))
        if seen.ids is not None:
            tell(model.ids.passed_as, (seen.ids, args, kwargs))
        token = thread, model, seen.shape, seen.rows, None, None
        log, serial = thread.log, thread.serial
        try:
            thread.inside, thread.call, thread.slot = FORWARD, token, _SLOT
            thread.key += seen.key
            model.tokens = seen.tokens
            if thread.trained is None and grad and model.has_weights:
                thread.trained = model
            thread.word[_SLOT] = now = clock.monotonic()
            event: Event = Called(now, serial, model.serial, grad, training, model.has_weights)
            if mark := thread.mark:
                mark(event)
            log.append(event)
            result = self._call_impl(*args, **kwargs)
            now = clock.monotonic()
            is_due = now >= thread.next_poll or len(log) >= MAX_EVENTS
            if thread.call is token and thread.is_usual and not (is_due or thread.open):
                thread.word[0] = now
                event = Returned(now, serial, seen.rows, seen.length, True, seen.tokens)
                if mark:
                    mark(event)
                log.append(event)
                thread.inside, thread.call, thread.slot = None, None, 0
                return result
        except BaseException:
            finish(token, RAISED)
            raise
        finish(token, result)
        return result

    ours = skip_frame(call) if only_chooses else measured
    probe.replace(torch.nn.Module, "__call__", ours)
    _tell_dynamo(original, ours)
    probe.on_removal(lambda: _tell_dynamo(ours, original))


def _tell_dynamo(old: object, new: object) -> None:
    """Dynamo goes straight to `forward` only while `__call__` is what it saw when imported."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        module: Any = sys.modules.get(name)
        if getattr(module, "unpatched_nn_module_call", None) is old:
            module.unpatched_nn_module_call = new
