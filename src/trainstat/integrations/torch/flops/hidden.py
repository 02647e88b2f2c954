"""Kernels from outside PyTorch, whose products no operator shows."""

import inspect
import re
import sys
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch.autograd.function import FunctionMeta

from trainstat.integrations.torch.patching.private import tree_leaves

_PRODUCT_NAME = re.compile("attn|attention|matmul|gemm|linear|conv(?!ert)", re.IGNORECASE)
# Their operators compute with ATen's, or not at all.
KNOWN_NAMESPACES = re.compile("aten|prims|profiler|fsdp|torchvision|_?c10d|_dtensor|streams")
_OWN_MODULES = {"torch", *sys.stdlib_module_names} - {"ctypes", "_ctypes"}
_EXITS = {"numpy", "data_ptr", "_to_dlpack"}  # by which a tensor's memory leaves PyTorch
_MAX_CALLS = 500_000
_CALL_SECONDS = 1e-6

harmless: set[str] = set()  # the autograd functions that were seen to make no product


def could_multiply(name: str, inputs: list[Any], outputs: list[Any]) -> bool:
    """Whether a kernel with these shapes could be other than elementwise, a norm or a reduction."""
    matrices = [shape for shape in inputs if sum(size != 1 for size in shape) > 1]
    if matrices and _PRODUCT_NAME.search(name):
        return True
    if len(matrices) < 2:
        return False
    fit = all(any(_broadcasts(shape, output) for output in outputs) for shape in matrices)
    # Attention makes one tensor of three of its size, and a gated activation of two.
    return not fit or sum(shape in outputs for shape in matrices) > len(outputs) + 1


def _broadcasts(shape: Any, to: Any) -> bool:
    """With dimensions of 1 put in wherever they are needed."""
    rest = iter(to)
    return all(size in rest for size in shape if size != 1)


def _shapes(values: object) -> list[Any]:
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_nested]
    with torch._C.DisableTorchFunction():
        return [
            (*x.shape,) for x in tensors if x.dtype not in (torch.bool, torch.int32, torch.long)
        ]


class _Open(Struct):
    frame: FrameType
    name: str
    inputs: list[Any]
    products: int  # seen before it
    is_operator: bool
    has_left: bool = False  # it has called compiled code that is not PyTorch's


class Tracer:
    """A profile function that follows custom autograd functions and custom operators."""

    def __init__(self, watch: Any) -> None:
        self._watch, self._calls = watch, 0
        kinds = torch._ops.OpOverload, torch._ops.OpOverloadPacket
        self._operators = [kind.__call__.__code__ for kind in kinds]
        self._open: list[_Open] = []
        self._applied: Any = None  # the autograd function whose `forward` is about to be called

    def switch(self, *, on: bool) -> None:
        """The program's own profiler has the right of way."""
        if sys.getprofile() in (None, self):
            sys.setprofile(self if on and self._calls < _MAX_CALLS else None)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "call":
                self._called(frame)
            elif event == "c_call" and isinstance(argument.__self__, FunctionMeta):
                self._applied = argument.__self__
            elif not self._open:
                return
            elif event == "c_call":
                owner = argument.__module__ or type(argument.__self__).__module__
                if argument.__name__ in _EXITS or owner.partition(".")[0] not in _OWN_MODULES:
                    self._open[-1].has_left = True
            elif event == "return" and frame is self._open[-1].frame:
                self._returned(self._open.pop(), argument)
        except Exception as error:  # noqa: BLE001
            self._watch.fail(error)

    def _called(self, frame: FrameType) -> None:
        self._calls += 1
        self._watch.spent += _CALL_SECONDS
        if self._calls >= _MAX_CALLS:
            self.switch(on=False)
        elif frame.f_code in self._operators:
            name = str(frame.f_locals.get("self", frame.f_locals.get("self_")))
            if not KNOWN_NAMESPACES.match(name):
                self._began(frame, name, is_operator=True)
        elif self._applied and frame.f_code is getattr(self._applied.forward, "__code__", None):
            function, self._applied = self._applied, None
            self._began(frame, function.__name__, is_operator=False)

    def _began(self, frame: FrameType, name: str, *, is_operator: bool) -> None:
        names, rest, keywords, values = inspect.getargvalues(frame)
        inputs = _shapes([values[each] for each in (*names, rest, keywords) if each])
        self._open.append(_Open(frame, name, inputs, self._watch.products, is_operator))

    def _returned(self, call: _Open, result: object) -> None:
        is_silent = call.products == self._watch.products
        outputs = _shapes(result) or call.inputs[-1:]
        if (is_silent if call.is_operator else call.has_left) and could_multiply(
            call.name, call.inputs, outputs
        ):
            self._watch.cannot(f"{call.name} runs a kernel that may hide matrix products")
        elif is_silent:
            harmless.add(call.name)
