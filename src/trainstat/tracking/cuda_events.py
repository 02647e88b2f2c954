"""CUDA events that are reused and never freed: freeing one in a forked worker aborts it."""

import sys
from typing import Any

_all: list[Any] = []
_free: dict[Any, list[Any]] = {}  # by device


def capturing() -> bool:
    """Whether a CUDA graph is being captured. No event may be recorded or queried then."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def record(device: Any, stream: Any = None) -> Any:
    """An event that the device reaches once it has done the work that is queued now."""
    cuda = sys.modules["torch"].cuda
    if free := _free.get(device):
        event = free.pop()
    else:
        _all.append(event := cuda.Event(enable_timing=True))
    event.record(stream or cuda.current_stream(device))
    return event


def give_back(device: Any, events: list[Any]) -> None:
    _free.setdefault(device, []).extend(events)


def pinned_memory(size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.float64, device="cpu", pin_memory=True)
