"""A rank's own forward time. Step time shows no straggler: under DDP it is the slowest rank's."""

from typing import Any

import torch

from trainstat import catalog
from trainstat.integrations.torch.garbage import CycleCollector
from trainstat.integrations.torch.hooks import Hooks
from trainstat.runtime import clock
from trainstat.store.store import Store

SAMPLE_SECONDS = 0.1  # the shortest time between two passes that are timed on a GPU


def time_forward(model: torch.nn.Module, timer: "ForwardTimer", hooks: Hooks) -> None:
    module = _own_module(model)
    hooks.before(module, timer.start)
    hooks.after(module, timer.stop)


def _own_module(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside DDP, whose own forward pass waits for other ranks' buffers."""
    inner = getattr(model, "_orig_mod", model)  # what `torch.compile` wrapped
    if isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        return _own_module(inner.module)
    return model


class ForwardTimer:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._started: float | None = None
        self._sample: _CudaSample | None = None
        self._on_cpu = False
        self._next_look = 0.0

    def start(self, module: torch.nn.Module, args: object = (), kwargs: object = None) -> None:
        self._started = None
        # Evaluation is not training, and DataParallel's replicas run in threads on shared hooks.
        if not torch.is_grad_enabled() or "_is_replica" in module.__dict__:
            return
        now = clock.monotonic()
        if now >= self._next_look:
            self._next_look = now + SAMPLE_SECONDS
            # Too slow to ask at every pass. `torch.export` runs hooks, on fake tensors.
            device = None if torch.compiler.is_compiling() else _device_of(module)
            self._on_cpu = device is not None and device.type == "cpu"
            if device is not None and not self._on_cpu and self._start_sample(device):
                self._started = now
        if self._on_cpu:
            # Collections have their own metric and their own alert.
            self._started = now - CycleCollector.paused_seconds

    def stop(self, module: object, args: object, output: object) -> None:
        started, self._started = self._started, None
        if started is None:
            return
        if self._on_cpu:
            seconds = clock.monotonic() - CycleCollector.paused_seconds - started
            self._store.channel("update", self._name).add({catalog.FORWARD_DURATION: (seconds,)})
        elif self._sample is not None:
            self._sample.end()

    def _start_sample(self, device: torch.device) -> bool:
        if device.type != "cuda":  # the host might time only the launch of its kernels
            self._store.faults.warn(f"forward time is not measured on {device.type} devices")
            return False
        # An event may be neither queried nor timed while a CUDA graph is being captured.
        if torch.cuda.is_current_stream_capturing():
            return False
        if self._sample is not None and self._sample.ended:
            if (seconds := self._sample.seconds()) is None:
                return False
            self._store.update(self._name, {catalog.FORWARD_DURATION: (seconds,)})
        self._sample = _CudaSample(device)
        return True


def _device_of(module: torch.nn.Module) -> torch.device | None:
    for parameter in module.parameters():
        return parameter.device
    return None if torch.cuda.is_initialized() else torch.device("cpu")  # type: ignore[no-untyped-call]


class _CudaSample:
    """Two events around a pass. They are read at a later pass, once the device has reached them."""

    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self._stream = cuda.current_stream(device)
        self._first, self._last = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        self._first.record(self._stream)
        self.ended = False

    def end(self) -> None:
        self._last.record(self._stream)
        self.ended = True

    def seconds(self) -> float | None:
        return self._first.elapsed_time(self._last) / 1000 if self._last.query() else None
