"""`instrument`, and the life of what it starts."""

import gc
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from trainstat.integrations.torch import collectives
from trainstat.integrations.torch.allocator import Allocator
from trainstat.integrations.torch.compiler import Compiler
from trainstat.integrations.torch.forward import ForwardTimer, time_forward
from trainstat.integrations.torch.garbage import CycleCollector
from trainstat.integrations.torch.hooks import Hooks
from trainstat.model.labels import as_label
from trainstat.model.values import Changes
from trainstat.registry import Registry, store_of
from trainstat.runtime import config, process
from trainstat.stats import MemoryPoolStats
from trainstat.store.store import Store

Model = TypeVar("Model", bound=torch.nn.Module | None)
# Polled off the training thread, for what to record under which name.
Probe = Callable[[], Iterable[tuple[str, MemoryPoolStats | Changes]]]

_monitors: dict[Store, "Monitor"] = {}


def instrument(
    model: Model = None,  # type: ignore[assignment]
    *,
    name: str = "default",
    registry: Registry | None = None,
) -> Model:
    """Measure this process's CUDA allocator, garbage collection and compilation, and `model`.

    `model` may be wrapped by DistributedDataParallel or `torch.compile`. It is returned, and its
    forward time is recorded as `name`, in place of an earlier model's. All of this lasts until the
    exporter is closed.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"instrument() takes a torch.nn.Module, not a {type(model).__name__}")
    name = as_label(name, "name")
    if (monitor := Monitor.of(store_of(registry))) and model is not None:
        hooks = monitor.hooks(name)
        time_forward(model, ForwardTimer(monitor.store, name), hooks)
    return model


class Monitor:
    """What is measured for one store, until it is cleared by `close` or a fork."""

    @staticmethod
    def of(store: Store) -> "Monitor | None":
        """The running monitor or else a new one; None in a process that should measure nothing."""
        if config.disabled() or _is_helper_process():
            return None
        for old in [monitor for monitor in _monitors.values() if not monitor.alive()]:
            old._end()
        if store not in _monitors:
            _monitors[store] = Monitor(store)
        return _monitors[store]

    def __init__(self, store: Store) -> None:
        self.store = store
        self._generation = store.generation
        self._hooks: dict[str, Hooks] = {}
        self._probes: dict[str, Probe] = {
            "the CUDA allocator": Allocator(store.faults).read,
            "torch.compile": Compiler().read,
            "collectives": collectives.read,
        }
        self._collector = CycleCollector(store, self.alive)
        gc.callbacks.append(self._collector.callback)
        store.watchers.add(self._poll, "torch")

    def alive(self) -> bool:
        return self.store.generation is self._generation

    def hooks(self, name: str) -> Hooks:
        """An empty set of hooks that replaces the previous one of this name."""
        if name in self._hooks:
            self._hooks[name].remove()
        self._hooks[name] = Hooks(self.store.faults, self.alive)
        return self._hooks[name]

    def _end(self) -> None:
        del _monitors[self.store]
        for hooks in self._hooks.values():
            hooks.remove()
        if self._collector.callback in gc.callbacks:
            gc.callbacks.remove(self._collector.callback)

    def _poll(self) -> None:
        self._collector.log_problems()
        for subject, probe in self._probes.copy().items():
            try:
                readings = list(probe())
            except Exception as error:  # noqa: BLE001 (another version of torch)
                del self._probes[subject]
                message = f"cannot measure {subject} in torch {torch.__version__}: {error!r}"
                self.store.faults.report("integration", message)
                continue
            for name, reading in readings if self.alive() else ():
                if isinstance(reading, MemoryPoolStats):
                    self.store.record(reading, name)
                else:
                    self.store.update(name, reading)


def _is_helper_process() -> bool:
    """Whether this is a DataLoader worker, or a spawned process still importing the script."""
    return process.is_importing_script() or torch.utils.data.get_worker_info() is not None
