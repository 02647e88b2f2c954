"""Accelerate builds a new loader from the one that it is given. A tracked one stays tracked."""

import functools
import sys
from collections.abc import Callable
from typing import Any

# Where each function that rebuilds a loader is bound, and the name of that argument.
_REBUILDERS = (
    ("accelerate.accelerator", "Accelerator", "prepare_data_loader", "data_loader"),
    ("accelerate.accelerator", None, "skip_first_batches", "dataloader"),
    ("accelerate.data_loader", None, "prepare_data_loader", "dataloader"),
    ("accelerate.data_loader", None, "skip_first_batches", "dataloader"),
    ("accelerate", None, "skip_first_batches", "dataloader"),
    ("transformers.trainer", None, "skip_first_batches", "dataloader"),
)


def follow_rebuilds() -> None:
    if "accelerate" not in sys.modules:
        return
    for module, class_name, name, argument in _REBUILDERS:
        owner = sys.modules.get(module)
        owner = getattr(owner, class_name, None) if class_name else owner
        function = getattr(owner, name, None)
        if function and not hasattr(function, "_trainstat"):
            setattr(owner, name, _following(function, 1 if class_name else 0, argument))


def _following(function: Callable[..., Any], position: int, argument: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        loader = args[position] if len(args) > position else kwargs.get(argument)
        rebuild = getattr(type(loader), "_trainstat_rebuild", None)
        if rebuild is None:
            return function(*args, **kwargs)
        others = {key: value for key, value in kwargs.items() if key != argument}
        before, after = args[:position], args[position + 1 :]
        return rebuild(loader, lambda bare: wrapper(*before, bare, *after, **others))

    wrapper._trainstat = True  # type: ignore[attr-defined]
    return wrapper
