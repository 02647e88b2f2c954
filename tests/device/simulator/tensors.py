"""Which tensors are on the device, and what it costs to use, move and read them.

A storage has a `place`: the stream that last wrote it, `PINNED`, or none. A kernel for every
operator, on a dispatch key that nothing else uses, passes the place on and takes a launch slot.
Unlike a dispatch mode, it is invisible to Python and to the compiler.
"""

import functools

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext, TracingContext

from . import cuda, rules
from .rules import thread
from .timeline import Operation, Queue

KEY, PINNED = "Fake", "pinned"  # the key lies below autograd and above tensor subclasses
_KEY = torch._C._dispatch_key_parse(KEY)
_DEVICE, _CPU = torch.device("cuda", rules.DEVICE), torch.device("cpu")
_Base, _parse_to = torch._C.TensorBase, torch._C._nn._parse_to
_library, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
# The host needs their results, or the sizes of them.
_BLOCKING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select"}
_BLOCKING |= {"_unique2", "bincount", "allclose"}
# `Parameter` needs a result of `detach` that Python has not seen. The rest is for speed.
_UNSEEN = {"detach", "alias", "view", "t", "as_strided", "expand"}
unseen = functools.partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_KEY))


def watch_this_thread():
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)


def is_compiling():
    """The compiler sees the tensors as they are, on the CPU."""
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(is_faking or CompileContext.try_get() or TracingContext.try_get())


def never_compiled(function):
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def flat(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from flat(value)


def _storage(tensor):
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):  # such as DTensor
        return _storage(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    with torch._C.DisableTorchFunction():
        return _Base.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def place(tensor):
    return getattr(_storage(tensor), "place", None)


def put(tensor, where):
    if (storage := _storage(tensor)) is not None:
        storage.place = where
    return tensor


@never_compiled
def on_device(tensor):
    watch_this_thread()
    return isinstance(place(tensor), Queue) and not is_compiling()


@functools.cache
def _operator(name):
    name, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


@never_compiled
def _kernel(name, /, *args, **kwargs):
    operator = _operator(name)
    with unseen(), torch._C.DisableTorchFunction():
        if is_compiling():
            return operator(*args, **kwargs)
        device, pins = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if is_made := bool(device and device.type == "cuda"):
            cuda.use(device.index)
            kwargs["device"] = _CPU
        is_used = any(isinstance(place(x), Queue) for x in flat((*args, *kwargs.values())))
        if is_used and operator._opname in _BLOCKING:
            rules.synchronise(queue=thread.stream)
        result = operator(*args, **kwargs)
        if pins:
            return _pinned(result)
        if (is_made or is_used) and not operator.is_view:
            outputs = [put(output, thread.stream) for output in flat([result])]
            if "empty" not in operator._opname and operator._opname not in _BLOCKING:
                rules.call()
                _compute_again_at_replay(outputs, lambda: operator(*args, **kwargs))
                thread.stream.mark()
        return result


def _compute_again_at_replay(outputs, compute):
    def node(_):
        with unseen():
            for output, value in zip(outputs, flat([compute()]), strict=False):
                _Base.copy_(output.data, value)

    if thread.stream.capture:
        thread.stream.capture.append(node)


def _pinned(tensor):
    rules.unsafe_call()  # cudaHostAlloc
    return put(tensor, PINNED)


def _transfer(host, non_blocking, *, to_host, then=None):
    """copy_kernel_cuda (ATen/native/cuda/Copy.cu): a blocking copy synchronises the stream.

    So, in effect, does a non-blocking one to pageable memory. From it, the driver stages the data.
    """
    rules.call()
    thread.stream.launch(Operation(then=then))
    if not non_blocking or (to_host and place(host) != PINNED):
        rules.synchronise(queue=thread.stream)


@never_compiled
def _copy(self, source, non_blocking=False):
    if not isinstance(source, Tensor) or on_device(self) == on_device(source):
        return _Base.copy_(self, source, non_blocking)
    with unseen():
        if on_device(self):
            _transfer(source, non_blocking, to_host=False)
            return _Base.copy_(self, source)
        value, target = source.detach().clone(), self.data
        _compute_again_at_replay([value], lambda: source)

    def arrive():  # the host's memory has the value only once the device has got this far
        with unseen(), torch.inference_mode():
            _Base.copy_(target, value)

    _transfer(self, non_blocking, to_host=True, then=arrive)
    return self


def _parse(*args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return _parse_to(*args, **kwargs)


@never_compiled
def _to(self, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = _parse(*args, **kwargs)
    if is_compiling() or device is None or device.type not in ("cpu", "cuda"):
        return _Base.to(self, *args, copy=copy, **kwargs)
    options = {"dtype": dtype or self.dtype, "memory_format": layout or torch.preserve_format}
    if to_device := device.type == "cuda":
        cuda.use(device.index)
    if on_device(self) == to_device:
        return _Base.to(self, _CPU, copy=copy, **options)
    with unseen():
        moved = _Base.to(self, _CPU, copy=True, **options)
    # _to_copy (ATen/native/TensorConversions.cpp) pins the result of a non-blocking copy.
    put(moved, thread.stream if to_device else PINNED if non_blocking else None)
    _transfer(self if to_device else moved, non_blocking, to_host=not to_device)
    return moved


def _reading(method):
    @never_compiled
    @functools.wraps(method)
    def read(self, *args, **kwargs):
        if not on_device(self):
            return method(self, *args, **kwargs)
        rules.synchronise(queue=thread.stream)
        with unseen():
            return method(self, *args, **kwargs)

    return read


def _from_data(function):
    @never_compiled
    @functools.wraps(function)
    def make(data, *args, device=None, pin_memory=False, **kwargs):
        if device is None or is_compiling() or _parse(device)[0].type != "cuda":
            made = function(data, *args, device=device, **kwargs)
            return _pinned(made) if pin_memory else made
        needs_grad = kwargs.pop("requires_grad", False)
        made = _to(function(data, *args, **kwargs), device)
        return made.requires_grad_() if needs_grad else made

    return make


def _wrapper_subclass(*args, **kwargs):
    if getattr(kwargs.get("device"), "type", None) == "cuda":
        kwargs["device"] = _CPU
    return _Base._make_wrapper_subclass(*args, **kwargs)


def _property(name, value):
    real = getattr(_Base, name).__get__
    return property(never_compiled(lambda self: value if on_device(self) else real(self)))


def install():
    # A fallback in Python would be shorter, but PyTorch cannot call one under a dispatch mode.
    _library.fallback(torch.library.fallthrough_kernel, KEY)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and name[6:] not in _UNSEEN:
            _aten.m.impl(name, KEY, functools.partial(_kernel, name[6:]), False)
    watch_this_thread()
    torch._C._nn._parse_to = _parse
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    for name in ("item", "tolist", "__float__", "__int__", "__bool__", "__reduce_ex__"):
        setattr(Tensor, name, _reading(getattr(Tensor, name)))
    for name, value in {"device": _DEVICE, "is_cuda": True, "is_cpu": False}.items():
        setattr(Tensor, name, _property(name, value))
    Tensor.to, Tensor.copy_ = _to, _copy
    Tensor.cpu = lambda self, **kwargs: _to(self, "cpu", **kwargs)
    Tensor.cuda = lambda self, device=None, non_blocking=False: _to(
        self, "cuda" if device is None else device, non_blocking=non_blocking
    )
    Tensor.get_device = lambda self: rules.DEVICE if on_device(self) else -1
    Tensor.is_pinned = lambda self: place(self) == PINNED
    Tensor.pin_memory = lambda self: self if self.is_pinned() else _pinned(self.clone())
    Tensor.record_stream = lambda self, stream: None
    Tensor._make_wrapper_subclass = staticmethod(_wrapper_subclass)
