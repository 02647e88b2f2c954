"""Seeing the products that a thread computes, for a while.

A dispatch mode would change the job: with one, ATen computes some functions another way. So the
operators that matter have a kernel of ours under a dispatch key that is otherwise unused. It hands
the call on as it came, and runs only while the thread has that key. Dynamo's guards would notice
the key, so it is off within compiled functions.
"""

import functools
import sys
import threading
from collections import Counter, deque
from math import prod
from time import perf_counter
from typing import Any

import torch
from torch import _C, Tensor

from trainstat.integrations.torch.flops.formulas import KERNELS
from trainstat.integrations.torch.flops.hidden import Tracer
from trainstat.integrations.torch.patching.dynamo import skip_frame
from trainstat.integrations.torch.patching.private import in_backward_pass, nodes_made
from trainstat.integrations.torch.patching.probes import is_imaginary, is_traced
from trainstat.model.phases import DATA
from trainstat.runtime import clock, process
from trainstat.tracking.threads import local

# Stands for work that cannot be counted. It is more than any count, so every sum with it is too.
UNKNOWN = 1 << 80
SEEN, UNSEEN = "seen", "unseen"  # whether the forward FLOPs of an autograd node were counted
TAG = "trainstat"  # in an unseen node's metadata: whether they have yet to be

_KEY_NAME = "TESTING_ONLY_GenericMode"
_native: Any = _C
try:
    KEY = _native._parse_dispatch_key(_KEY_NAME)
    _KEYS, _include = _native.DispatchKeySet(KEY), _native._dispatch_tls_set_dispatch_key_included
except (AttributeError, TypeError):  # `_register` reports it, and only the count is lost
    KEY, _include = None, lambda *_: None
drop_key = functools.partial(_include, KEY, False)  # has no frame, which Dynamo would compile
_FREE_SECONDS, _SHARE = 20.0, 0.005  # that watching may take, and then of the time
_DETOUR_SECONDS = 15e-6  # through Python, which no clock of ours is around


class Watch:
    """One thread's."""

    backward: "Watch | None" = None  # is in a backward pass, which autograd's threads may run

    def __init__(self) -> None:
        self.is_open = self.in_call = self.makes_graph = False
        self.in_compiled = 0  # the id of the outermost compiled function's frame
        self.graph: Any = None  # the run of a compiled graph that is under way
        self.tracer: Tracer | None = None
        self.flops, self.products, self.why = 0, 0, ""
        self.born, self.spent = clock.monotonic(), 0.0
        self.kinds: Counter[tuple[torch.dtype, bool]] = Counter()  # by dtype, and whether cuDNN's
        self.fault: Exception | None = None
        # From which number on this thread's autograd nodes are SEEN, UNSEEN or a graph's.
        self.marks: deque[tuple[int, Any]] = deque([(0, UNSEEN)], 8192)

    def reset(self) -> None:
        self.in_call, self.graph, self.fault = False, None, None
        self.flops, self.born, self.spent = 0, clock.monotonic(), 0.0
        self.close()
        self.update()

    def is_over_budget(self, grace: float = 0.0) -> bool:
        return self.spent > _FREE_SECONDS + grace + _SHARE * (clock.monotonic() - self.born)

    def update(self) -> None:
        """Call this after changing any of the state."""
        hidden = self.graph or (UNSEEN if self.in_compiled else None)
        mark = hidden or (SEEN if self.in_call or self.is_open else UNSEEN)
        if mark is not self.marks[-1][1]:
            self.marks.append((nodes_made(), mark))
        if on := not hidden and watching() is not None:
            _register()
        _include(KEY, on)
        if self.tracer:
            self.tracer.switch(on=on)

    def open(self, *, traces: bool) -> None:
        """Takes effect with the next update."""
        self.is_open = self.is_open or not self.is_over_budget()
        if self.is_open and traces:
            self.tracer = self.tracer or Tracer(self)

    def follow_backward(self, *, makes_graph: bool) -> None:
        self._stop_tracing()
        Watch.backward, self.makes_graph = self, makes_graph
        self.update()

    def close(self) -> None:
        if not self.is_open:
            return
        self._stop_tracing()
        self.is_open = False
        if Watch.backward is self:
            Watch.backward = None
        self.update()

    def take(self) -> int:
        flops, self.flops = self.flops, 0
        return flops

    def take_kind(self) -> tuple[torch.dtype, bool]:
        """That of most FLOPs."""
        kinds, self.kinds = self.kinds, Counter()
        return kinds.most_common(1)[0][0]

    def add(self, flops: int, kind: tuple[torch.dtype, bool]) -> None:
        self.flops += flops
        self.kinds[kind] += flops

    def cannot(self, why: str) -> None:
        self.flops, self.why = self.flops + UNKNOWN, why

    def fail(self, error: Exception) -> None:
        process.raise_if_from_signal_handler(error)
        self.fault = error
        self._stop_tracing()

    def saw(self, name: str, result: Any, args: Any, kwargs: Any) -> None:
        node = _native._current_autograd_node()
        if self.is_over_budget(grace=_FREE_SECONDS):  # in a pass that has no end
            self.close()
        if local.thread.inside == DATA or is_traced() or (node and self._is_recomputed()):
            return
        tensors = [x for x in args if isinstance(x, Tensor)]
        self.products += 1
        formula = KERNELS[name]
        if formula is None or any(x.is_nested or x.layout != torch.strided for x in tensors):
            self.cannot(f"there is no formula for {name} on these tensors")
        elif not is_imaginary(tensors[0]):
            forward, backward = formula(result, *args, **kwargs)
            flops = backward if name.endswith("_backward") else forward
            # The first product of a node's backward tells the size of its forward.
            if node and node.metadata.get(TAG):
                node.metadata[TAG], flops = False, flops + forward
            self.add(flops // _sharers(result), kind_of(name, tensors[0], result))

    def _stop_tracing(self) -> None:
        if tracer := self.tracer:
            self.tracer = None
            tracer.switch(on=False)

    def _is_recomputed(self) -> bool:
        """Within a backward pass: whether this is a forward pass again."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "_engine_run_backward":
            if frame.f_code.co_name in ("_call_impl", "recompute_fn"):
                return True
            frame = frame.f_back
        return torch.is_grad_enabled() and not self.makes_graph


class _Local(threading.local):
    def __init__(self) -> None:
        self.watch = Watch()


here = _Local()
process.in_forked_child(lambda: here.watch.close())


def watching() -> Watch | None:
    if (watch := here.watch).is_open:
        return watch
    return Watch.backward if in_backward_pass() != -1 else None


def look_away() -> None:
    """For the rest of the running autograd node, after which the engine restores the keys."""
    _native._dispatch_tls_set_dispatch_key_excluded(KEY, True)


def is_looking() -> bool:
    is_included = _native._dispatch_tls_is_dispatch_key_included(KEY)
    return bool(is_included and not _native._dispatch_tls_is_dispatch_key_excluded(KEY))


def kind_of(name: str, operand: Any, result: Any) -> tuple[torch.dtype, bool]:
    """Autocast shows in the result, and 8 bits only in the operands."""
    dtype = getattr(operand if operand.dtype.itemsize == 1 else _first(result), "dtype", None)
    return dtype or operand.dtype, "conv" in name or "rnn" in name


def _first(result: Any) -> Any:
    results = result if isinstance(result, tuple | list) else (result,)
    return next((x for x in results if isinstance(x, Tensor)), None)


def _sharers(result: Any) -> int:
    """Among how many ranks the work on a DTensor is divided."""
    placements = enumerate(getattr(first := _first(result), "placements", ()))
    return prod(first.device_mesh.size(axis) for axis, x in placements if not x.is_replicate())


@functools.cache
def _register() -> object:
    """For good: taking a kernel away is not safe while another thread may run it."""
    if KEY is None:
        raise LookupError(f"cannot use the dispatch key {_KEY_NAME}")
    others = _native._dispatch_library("IMPL", "_", _KEY_NAME)
    others.fallback_fallthrough()
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in KERNELS:
        if packet := getattr(torch.ops.aten, name, None):
            for overload in packet.overloads():
                operator = getattr(packet, overload)
                library.impl(operator, _kernel(name, operator), _KEY_NAME, with_keyset=True)
    return others, library


def _kernel(name: str, operator: Any) -> Any:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch, keys = watching(), keys.remove(KEY)
        if watch is None:  # leaving `inference_mode` has brought the key back
            drop_key()
            return operator.redispatch(keys, *args, **kwargs)
        if any(isinstance(x, Tensor) and _is_wrapper(x) for x in args):
            # A tensor subclass or `vmap` calls operators in turn, which may or may not be seen.
            products, result = watch.products, operator.redispatch(keys, *args, **kwargs)
            if watch.products > products:
                return result
        else:
            with _native._ExcludeDispatchKeyGuard(_KEYS):
                result = operator.redispatch(keys, *args, **kwargs)
        began = perf_counter()
        try:
            with _C.DisableTorchFunction():
                watch.saw(name, result, args, kwargs)
        except Exception as error:  # noqa: BLE001
            watch.fail(error)
        watch.spent += perf_counter() - began + _DETOUR_SECONDS
        return result

    return skip_frame(kernel)


def _is_wrapper(tensor: Tensor) -> bool:
    is_subclass = _native._dispatch_keys(tensor).has(_native.DispatchKey.Python)
    return bool(is_subclass or _native._functorch.is_functorch_wrapped_tensor(tensor))
