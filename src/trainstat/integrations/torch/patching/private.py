"""The private functions of PyTorch that are bound at import, and not looked up at each call.

One that a version lacks raises when it is called. So it costs the probes that call it, where a
failed import would cost them all, and end a program that imports trainstat itself.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch


def _function(*paths: str) -> Callable[..., Any]:
    """The first of these that `torch` has."""
    for path in paths:
        try:
            return attrgetter(path)(torch)  # type: ignore[no-any-return]
        except AttributeError:
            continue

    def missing(*_: object) -> None:
        raise AttributeError(f"there is no torch.{paths[0]}")

    return missing


in_backward_pass = _function("_C._current_graph_task_id")  # -1 outside of one
nodes_made = _function("autograd._get_sequence_nr")
dispatch_modes = _function("_C._len_torch_dispatch_stack")  # how many are open
in_torch_func = _function("_C._are_functorch_transforms_active")
in_jit_trace = _function("_C._get_tracing_state")
# The older function logs a warning in the versions that have the newer.
in_fx_trace = _function(
    "fx._symbolic_trace.is_fx_symbolic_tracing", "fx._symbolic_trace.is_fx_tracing"
)
tree_leaves = _function("utils._pytree.tree_leaves")
tree_map = _function("utils._pytree.tree_map")
