"""The constants that a loss was last divided by, read from the end of its graph."""

from math import prod
from typing import Any

import torch

from trainstat.integrations.torch.patching.private import nodes_made
from trainstat.integrations.torch.patching.probe import Probe
from trainstat.integrations.torch.patching.probes import declare
from trainstat.runtime.threads import get_ident

_MAX_NODES = 64
_SUM = 2  # as a loss function's reduction
_DIVISIONS = ("DivBackward0", "DivBackward1")
_PRODUCTS = ("MulBackward0", "MulBackward1")
_SUMS = ("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1")
_MEANS = ("MeanBackward0", "MeanBackward1")
_SAME_SIZE = ("NegBackward0", "ToCopyBackward0", "CloneBackward0", "AliasBackward0")
_RESHAPES = ("ViewBackward0", "SqueezeBackward0", "UnsqueezeBackward0")

# In older versions of PyTorch, a saved tensor does not say whether it has a hook.
_open_hooks = 0
_hooks_ended: tuple[int, int] | None = None  # on which thread, and at which of its nodes


def of(roots: Any) -> tuple[float, ...]:
    """Those of all the terms of the roots' sum, the outermost first."""
    return _shared([root.grad_fn for root in roots], [_MAX_NODES])


def _shared(nodes: list[Any], budget: list[int]) -> tuple[float, ...]:
    shared = None
    for node in nodes:
        own = _of_node(node, budget)
        shared = own if shared is None else tuple(n for n in shared if n in own)
        if not shared:
            break
    return shared or ()


def _of_node(node: Any, budget: list[int]) -> tuple[float, ...]:
    kind, budget[0] = type(node).__name__, budget[0] - 1
    if budget[0] < 0:
        return ()
    is_idle = kind == "SumBackward0" and prod(node._saved_self_sym_sizes) == 1
    if is_idle or kind in (*_MEANS, *_SUMS, *_SAME_SIZE, *_RESHAPES):
        return _shared(_inputs(node), budget)
    if kind not in _DIVISIONS and kind not in _PRODUCTS:
        return ()
    operands = [operand for operand, _ in node.next_functions]
    if len(inputs := _inputs(node)) > 1 or (kind in _DIVISIONS and operands[0] is None):
        return ()
    constant = _constant(node, "self" if operands[0] is None else "other")
    divisor = 1 / constant if constant and kind in _PRODUCTS else constant
    inner = _of_node(inputs[0], budget)
    if not 1.001 < divisor < 2**31:
        return inner
    divisor, sizes = _rounded(divisor), _summed(inputs[0])
    if divisor in inner or divisor in sizes:
        return inner
    # A sum over more than its own size is a mean's share of a larger one.
    shares = [_rounded(divisor / size) for size in sizes if 0 < size < divisor]
    return *shares[:1], divisor, *inner


def _inputs(node: Any) -> list[Any]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _saved(node: Any, operand: str) -> Any:
    """None if reading it would run a hook, such as checkpointing's."""
    saved = getattr(node, f"_raw_saved_{operand}", None)
    if saved is not None and getattr(saved, "unpack_hook", _may_have_hooks(node)):
        return None
    try:
        return getattr(node, f"_saved_{operand}", None)
    except RuntimeError:  # freed or changed in place, which the backward pass will say
        return None


def _constant(node: Any, operand: str) -> float:
    """0 if it cannot be read, or only by waiting for a device."""
    value = _saved(node, operand)
    if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
        value = value.item()
    return value if type(value) in (int, float) else 0


def _may_have_hooks(node: Any) -> bool:
    if _open_hooks or _hooks_ended is None:
        return _open_hooks > 0
    thread, number = _hooks_ended
    return thread != get_ident() or node._sequence_nr() < number


def _rounded(divisor: float) -> float:
    """A whole number, if it is one but for the rounding of its inverse."""
    return round(divisor) if abs(divisor - round(divisor)) < 1e-6 * divisor else divisor


def _summed(node: Any) -> tuple[int, ...]:
    """If it is a sum, the numbers that would make it a mean: of its elements or its rows."""
    for _ in range(_MAX_NODES):
        kind = type(node).__name__
        if kind.startswith("SumBackward") or getattr(node, "_saved_reduction", None) == _SUM:
            shape = _input_shape(node)
            if kind.startswith("NllLoss"):  # the targets that it does not ignore, if that is known
                return round(_constant(node, "total_weight")), *shape[:1]
            # An axis from the end is saved as an unsigned number.
            axes = [axis - (axis >> 63 << 64) for axis in getattr(node, "_saved_dim", None) or ()]
            if 0 < len(axes) < len(shape):
                return (prod(shape[axis] for axis in axes),)
            return prod(shape), *shape[:1]
        if kind not in (*_SUMS, *_PRODUCTS, *_SAME_SIZE):
            break
        node = _inputs(node)[0]
    return ()


def _input_shape(node: Any) -> Any:
    source, output = next(each for each in node.next_functions if each[0] is not None)
    if metadata := getattr(source, "_input_metadata", None):
        return metadata[output].shape
    # Older versions of PyTorch tell it only by what the node has saved.
    return getattr(node, "_saved_self_sym_sizes", ()) or getattr(_saved(node, "self"), "shape", ())


@declare("hooks on saved tensors", "torch")
def _hooks(probe: Probe, _: object) -> None:
    def entered(*_: object) -> None:
        global _open_hooks
        _open_hooks += 1

    def left(*_: object) -> None:
        global _open_hooks, _hooks_ended
        _open_hooks, _hooks_ended = max(_open_hooks - 1, 0), (get_ident(), nodes_made())

    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        probe.wrap(torch.autograd.graph, "saved_tensors_hooks.__enter__", entered)
        probe.wrap(torch.autograd.graph, "saved_tensors_hooks.__exit__", left)
