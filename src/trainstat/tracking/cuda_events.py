"""CUDA events that are reused and never freed: freeing one in a forked worker aborts it."""

import sys
import threading
from typing import Any

_all: list[Any] = []
_free: dict[Any, list[Any]] = {}  # by device
_is_capturing = False  # on any thread
no_capture_begins = threading.Lock()  # while this is held


def capturing() -> bool:
    """Whether a CUDA graph is being captured. No event may be recorded or queried then."""
    return _is_capturing or sys.modules["torch"].cuda.is_current_stream_capturing()


def set_capturing(is_capturing: bool) -> None:
    global _is_capturing
    _is_capturing = is_capturing
    if is_capturing and no_capture_begins.acquire(timeout=1.0):  # a query takes microseconds
        no_capture_begins.release()


def record(stream: Any) -> Any:
    """An event that the device reaches once it has done the work that is queued now."""
    if free := _free.get(stream.device):
        event = free.pop()
    else:
        _all.append(event := sys.modules["torch"].cuda.Event(enable_timing=True))
    event.record(stream)
    return event


def give_back(device: Any, event: Any) -> None:
    _free.setdefault(device, []).append(event)


def pinned_memory(size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.float64, device="cpu", pin_memory=True)
