"""Reading a number from a PyTorch tensor without waiting for its device. Imports no PyTorch."""

import sys
from collections import deque
from collections.abc import Callable
from threading import Lock, get_ident
from typing import Any

from trainstat.runtime import clock
from trainstat.tracking import cuda_events

_SLOTS = 1024  # values on their way from a device
_BATCH_SECONDS = 1.0  # they are collected together
_pinned: list[Any] = []  # never freed: in a forked worker, that would call into CUDA and abort
_free_slots = list(range(_SLOTS))


def is_being_compiled() -> bool:
    """True while `torch.compile` traces the caller, which must then add nothing to the graph."""
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    return is_compiling is not None and bool(is_compiling())


def is_tensor(value: object) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)  # torch may be half imported
    return isinstance(kind, type) and isinstance(value, kind)


class TensorReader:
    """Hands each tensor's value to its `deliver`: at once from a CPU, later from a GPU."""

    def __init__(self) -> None:
        self._under_way: deque[tuple[Any, int, Any, Callable[[float], None]]] = deque()
        self._thread: int | None = None  # the last to send
        self._next_batch, self._collecting = 0.0, Lock()

    def read(self, tensor: Any, deliver: Callable[[float], None]) -> bool:
        """False if it has no value yet. Raises ValueError for one that cannot be read so."""
        torch = sys.modules["torch"]
        if type(tensor) is not torch.Tensor:
            tensor = _plain(torch, tensor)
        if tensor.numel() != 1 or tensor.is_complex():
            raise ValueError(f"it is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        if tensor.is_cpu:
            deliver(float(tensor.item()))
        elif not tensor.is_cuda:
            raise ValueError(f"reading it would wait for the {tensor.device.type} device")
        elif cuda_events.capturing():
            return False  # the copy would become part of the graph
        else:
            self._send(torch, tensor, deliver)
        return True

    def collect(self, *, on_any_thread: bool = False) -> None:
        """Deliver what has arrived. Another thread than the sender must keep captures away."""
        under_way, may_ask = self._under_way, on_any_thread or get_ident() == self._thread
        if not (under_way and may_ask) or cuda_events.capturing():
            return
        if self._collecting.acquire(blocking=False):
            try:
                self._next_batch = clock.monotonic() + _BATCH_SECONDS
                while under_way and _has_arrived(under_way[0]):
                    event, slot, device, deliver = under_way.popleft()
                    cuda_events.give_back(device, event)
                    value = _pinned[0][slot].item()
                    _free_slots.append(slot)
                    deliver(value)
            finally:
                self._collecting.release()

    def _send(self, torch: Any, tensor: Any, deliver: Callable[[float], None]) -> None:
        self._thread = get_ident()
        if clock.monotonic() >= self._next_batch or len(_free_slots) < _SLOTS / 2:
            self.collect()
        if not _free_slots:
            raise ValueError(f"the device is more than {_SLOTS} values behind")
        if not _pinned:
            with torch.inference_mode(False):
                _pinned.append(cuda_events.pinned_memory(_SLOTS))
        slot = _free_slots.pop()
        _pinned[0][slot].copy_(tensor.detach().reshape(()).double(), non_blocking=True)
        event = cuda_events.record(torch.cuda.current_stream(tensor.device))
        self._under_way.append((event, slot, tensor.device, deliver))


def _has_arrived(sent: tuple[Any, ...]) -> bool:
    event, _, device, _ = sent
    with sys.modules["torch"].cuda.device(device):  # a thread starts on device 0
        return bool(event.query())


def _plain(torch: Any, tensor: Any) -> Any:
    """The ordinary tensor in a subclass. Asking a sharded one for its value starts a collective."""
    placements = getattr(tensor, "placements", None)
    if placements is not None and all(placement.is_replicate() for placement in placements):
        tensor = tensor._local_tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError(f"a {type(tensor).__name__} may not hold its whole value on this rank")
    return tensor
