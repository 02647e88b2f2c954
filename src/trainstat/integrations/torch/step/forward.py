"""The forward pass: the outermost call of any module."""

import functools
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainstat.fold.events import Called, Returned, Samples
from trainstat.integrations.torch.patching.dynamo import skip_frame
from trainstat.integrations.torch.patching.like_importlib_bootstrap import call_module
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import (
    Learner,
    declare,
    in_backward_pass,
    is_imaginary,
    is_traced,
    poll,
    record,
)
from trainstat.integrations.torch.polls.device import timer
from trainstat.integrations.torch.step import by_hand, models, optimizer
from trainstat.integrations.torch.step.models import Model
from trainstat.model.phases import FORWARD
from trainstat.tracking.threads import Thread, blame, local

_NO_SIZE: tuple[Any, Samples | None] = (), 0


class Call:
    """An open call of a module."""

    __slots__ = ("grad", "inner", "layer_shape", "model", "rows", "shape", "thread")

    def __init__(self, thread: Thread, model: Model, args: Args, kwargs: Kwargs) -> None:
        self.thread, self.model, self.grad = thread, model, torch.is_grad_enabled()
        self.shape, self.rows = models.size_of(args, kwargs) if model.has_weights else _NO_SIZE
        self.layer_shape = self.shape if model.is_time_major else ()
        self.inner: Call | None = None  # the first call of a model within a module's first call

    def begin(self, *, outermost: bool) -> None:
        thread, model = self.thread, self.model
        training = getattr(model.module(), "training", False)  # frozen TorchScript has none
        facts = model.serial, self.grad, training, model.has_weights, outermost
        record(Called(thread.enter(FORWARD), thread.serial, *facts))

    def end(self, rows: Samples | None, *, timed: bool) -> float:
        thread, shape = self.thread, self.shape
        length = int(shape[1]) if len(shape) > 1 else 0
        record(Returned(now := thread.leave(FORWARD), thread.serial, rows, length, timed))
        return now

    def samples(self) -> Samples:
        if self.rows is not None:
            return self.rows
        if self.model.axis is None:
            self.model.learn_axis(self.shape, self.layer_shape)
        rows = self.model.rows(self.shape, self.layer_shape)
        return rows * self.thread.microbatches if self.grad and type(rows) is int else rows


def began(args: Args, kwargs: Kwargs) -> Call | None:
    """The first of `args` is the module."""
    thread = local.thread
    if thread.inside:
        return _began_within(thread.call, args, kwargs) if thread.inside == FORWARD else None
    if is_traced() or in_backward_pass() != -1:  # on autograd's thread, it is a recomputation
        return None
    model, args = Model.of(args[0]), args[1:]
    if model.is_trainer or (args and isinstance(args[0], torch.Tensor) and is_imaginary(args[0])):
        return None
    if thread.stepping:
        optimizer.forget_raised(thread)
    if model.on_call:
        model.on_call(model.module(), args, kwargs)
    thread.call = call = Call(thread, model, args, kwargs)
    if call.grad and model.has_weights:
        by_hand.weights.trained = by_hand.weights.trained or model
    if timer.is_between_steps and call.grad:
        timer.new_step(thread)
    call.begin(outermost=True)
    thread.inside = FORWARD
    thread.curious = model.is_new or model.axis is None or len(models.watched) > model.is_watched
    return call


def _began_within(outer: Call, args: Args, kwargs: Kwargs) -> Call | None:
    module, args, thread = args[0], args[1:], outer.thread
    if outer.model.axis is None and not outer.layer_shape and models.is_time_major(module):
        outer.layer_shape = models.size_of(args, kwargs)[0]
    wanted = outer.model.is_new and outer.inner is None
    if not (wanted or id(module) in models.known) or is_traced():
        return None
    if (model := Model.of(module)) is outer.model:  # DDP and `torch.compile` call what they wrap
        return None
    if wanted and model.has_weights:
        outer.inner = Call(thread, model, args, kwargs)
    if not model.is_watched or model.is_open:
        return None
    model.is_open = True
    if model.on_call:
        model.on_call(module, args, kwargs)
    (call := Call(thread, model, args, kwargs)).begin(outermost=False)
    return call


def ended(call: Call, result: object) -> None:
    thread, model = call.thread, call.model
    timed = result is not RAISED and _is_on_host(model)
    if thread.call is call:
        thread.inside, thread.call, thread.curious, model.is_new = None, None, False, False
        poll(call.end(call.samples(), timed=timed))
    elif model.is_open:
        model.is_open = False
        call.end(None, timed=timed)
    if result is RAISED and not model.is_trainer:
        blame(sys.exc_info()[1], FORWARD)


def found_trainer(thread: Thread) -> None:
    """A backward pass begins within a module's call, so the forward pass was one within it."""
    call, thread.call, thread.inside, thread.curious = thread.call, None, None, False
    call.model.is_trainer = True
    call.end(None if call.inner else call.samples(), timed=False)
    if call.inner:
        call.inner.begin(outermost=True)
        call.inner.end(call.inner.samples(), timed=False)


def _is_on_host(model: Model) -> bool:
    """On a device, the host might time only the launch of the kernels."""
    if Learner.device is not None:
        return bool(Learner.device.type == "cpu")
    # FSDP2 can keep the parameters on the CPU while the work is on a GPU.
    return model.is_on_cpu and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]


@declare("forward passes", "torch")
def _modules(probe: Probe, _: object) -> None:
    original = torch.nn.Module.__call__

    # All that PyTorch's own `__call__` does is to choose one of these two.
    names = getattr(getattr(original, "__code__", None), "co_names", None)
    is_usual = names == ("_compiled_call_impl", "_call_impl")
    measured = probe.wrapper(skip_frame(call_module) if is_usual else original, began, ended)

    # Runs for every layer. It stands in for the original's frame, and so adds none to the stack.
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        thread = local.thread
        if thread.inside and not thread.curious and is_usual and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return measured(self, *args, **kwargs)

    probe.replace(torch.nn.Module, "__call__", skip_frame(call))
    _tell_dynamo(original, call)
    probe.on_removal(lambda: _tell_dynamo(call, original))


def _tell_dynamo(old: object, new: object) -> None:
    """Dynamo goes straight to `forward` only while `__call__` is what it saw when imported."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        module: Any = sys.modules.get(name)
        if getattr(module, "unpatched_nn_module_call", None) is old:
            module.unpatched_nn_module_call = new
