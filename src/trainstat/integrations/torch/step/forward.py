"""The forward pass: the outermost call of any module."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from trainstat.fold.events import Called, Returned, Samples
from trainstat.integrations.torch.flops import passes
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.patching.private import in_backward_pass
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs
from trainstat.integrations.torch.patching.probes import channels
from trainstat.integrations.torch.step import models, optimizer
from trainstat.integrations.torch.step.forms import MAX_FORMS, Seen, form_of
from trainstat.integrations.torch.step.models import Model, known, watched
from trainstat.model.phases import FORWARD
from trainstat.runtime import clock
from trainstat.tracking.threads import Thread, blame, local

# An open call: its input's shape, its samples if they are not one of those dimensions, and, if it
# is to be remembered, its form and where its ids are.
Call = tuple[Thread, Model, Any, Samples | None, Hashable, int | str | None]


def began(args: Args, kwargs: Kwargs) -> Call | None:
    """The first of `args` is the module."""
    thread = local.thread
    if thread.inside:
        return _began_within(thread, args, kwargs) if thread.inside == FORWARD else None
    if (call := _look_closely(thread, args[0], args[1:], kwargs)) is None:
        return None
    model = call[1]
    if (grad := is_grad_enabled()) and thread.trained is None and model.has_weights:
        thread.trained = model
    facts = model.serial, grad, getattr(model.module(), "training", False), model.has_weights
    thread.begin(FORWARD, Called(clock.monotonic(), thread.serial, *facts), channels)
    thread.inside, thread.call = FORWARD, call
    thread.curious = model.is_new or model.axis is None or len(watched) > (model.serial in watched)
    model.is_usual &= not thread.curious
    passes.module_began(model, args, kwargs)
    return call


def ended(call: Call, result: object) -> None:
    thread, model, shape, rows, form, ids = call
    if thread.call is call:
        thread.inside, thread.call, thread.curious, model.is_new = None, None, False, False
        passes.module_ended(model, failed=result is RAISED)
        if rows is None:
            rows = model.rows(shape)
            if thread.microbatches > 1 and type(rows) is int and is_grad_enabled():
                rows *= thread.microbatches
    elif model.is_open:
        model.is_open, rows = False, None
    else:
        return  # it has turned out to be a trainer
    # On a device that is not followed, the host might time only the launch of the kernels.
    is_timed = bool(thread.mark) or (thread.device is None if thread.learns else _is_on_host(model))
    length = shape[1] if len(shape) > 1 else 0
    tokens = None if rows is None or model.ids.is_table else model.tokens
    if form or not model.is_usual:
        _remember(model, form, Seen(model.key, shape, rows, length, tokens, ids))
    facts = rows, length, is_timed and result is not RAISED
    thread.end(Returned(now := clock.monotonic(), thread.serial, *facts, tokens), channels)
    if result is RAISED:
        blame(FORWARD)
    elif now >= thread.next_poll:
        thread.poll(now)


def _remember(model: Model, form: Hashable, seen: Seen) -> None:
    old = model.seen.get(form)
    has_changed = old is not None and old.key != seen.key
    if has_changed or not model.is_usual or len(model.seen) >= MAX_FORMS:
        model.seen.clear()
    if form and model.is_usual:
        model.seen[form] = seen
        if has_changed and old and old.key:
            passes.nearly_missed()


def found_trainer(thread: Thread) -> None:
    """A backward pass begins within a module's call, so the forward pass was one within it."""
    model = thread.call[1]
    ended(thread.call, RAISED)
    model.is_trainer = True
    model.seen.clear()
    if inner := model.first_inner:
        now, (model, shape, rows) = clock.monotonic(), inner
        probes.record(
            Called(
                now, thread.serial, model.serial, True, getattr(model.module(), "training", False)
            )
        )
        probes.record(Returned(now, thread.serial, rows or model.rows(shape), timed=False))


def _look_closely(thread: Thread, module: Any, args: Args, kwargs: Kwargs) -> Call | None:
    if probes.is_traced() or in_backward_pass() != -1:  # a recomputation, on its own thread
        return None
    model, first = Model.of(module), args[0] if args else None
    if model.is_trainer or (isinstance(first, Tensor) and probes.is_imaginary(first)):
        return None
    if thread.stepping:
        optimizer.forget_raised(thread)
    if model.on_call:
        model.on_call(model.module(), args, kwargs)
    shape, rows = models.size_of(args, kwargs) if model.has_weights else ((), None)
    model.tokens, ids = models.tokens_of(model, args, kwargs), model.ids.argument
    training = getattr(model.module(), "training", False)
    form = form_of(training, args, kwargs)
    model.is_usual = thread.learns and thread.microbatches == 1
    model.key, model.layer_shape = 0, ()
    return thread, model, shape, rows, form, ids


def _began_within(thread: Thread, args: Args, kwargs: Kwargs) -> Call | None:
    outer, module, args = thread.call[1], args[0], args[1:]
    if probes.is_traced():
        return None
    passes.layer_began(module, args)
    if outer.axis is None and not outer.layer_shape and models.is_time_major(module):
        outer.layer_shape = models.size_of(args, kwargs)[0]
    if outer.is_new:
        outer.ids.layer_began(module, args)
    wanted = outer.is_new and outer.first_inner is None
    model = Model.of(module) if wanted else known.get(id(module))
    if model is None or model is outer:  # DDP and `torch.compile` call what they wrap
        return None
    if wanted and model.has_weights:
        outer.began_with(model, *models.size_of(args, kwargs))
    if model.serial not in watched or model.is_open:
        return None
    if model.on_call:
        model.on_call(module, args, kwargs)
    model.is_open = True
    call = Called(
        clock.monotonic(), thread.serial, model.serial, is_grad_enabled(), outermost=False
    )
    thread.begin(FORWARD, call, channels)
    return thread, model, (), None, None, None


def _is_on_host(model: Model) -> bool:
    # FSDP2 can keep the parameters on the CPU while the work is on a GPU.
    return model.is_on_cpu and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
