"""`instrument`, and the monitor that has the probes record in one store's log."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from trainstat.fold.events import Framework, Named, Watching
from trainstat.integrations.torch import around, step  # noqa: F401 (they declare the probes)
from trainstat.integrations.torch.around import parallelism
from trainstat.integrations.torch.flops import passes
from trainstat.integrations.torch.garbage.collector import CycleCollector
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.polls.compiler import Compiler
from trainstat.integrations.torch.polls.device import follower
from trainstat.integrations.torch.polls.schedule import Polls
from trainstat.integrations.torch.step import backward, by_hand, models
from trainstat.model.labels import as_label
from trainstat.registry import Registry, store_of
from trainstat.runtime import config, process
from trainstat.store.store import Store
from trainstat.tracking.log import Log
from trainstat.tracking.scalars import Scalars
from trainstat.tracking.threads import local

Model = TypeVar("Model", bound=torch.nn.Module | None)


def instrument(
    model: Model = None,  # type: ignore[assignment]
    *,
    name: str = "default",
    registry: Registry | None = None,
) -> Model:
    """Measure this process's phases, CUDA allocator, garbage collection and compilation.

    `model` may be wrapped by DistributedDataParallel or `torch.compile`. It is returned unchanged,
    and its forward time is recorded as `name`, in place of an earlier model's. All of this lasts
    until the exporter is closed.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"instrument() takes a torch.nn.Module, not a {type(model).__name__}")
    name = as_label(name, "name")
    if monitor := Monitor.of(store_of(registry)):
        monitor.wake()
        if model is not None:
            monitor.watch(model, name)
    return model


class Monitor:
    """What is measured for one store, until it is cleared by `close` or a fork."""

    @staticmethod
    def of(store: Store) -> "Monitor | None":
        """The running monitor or else a new one; None in a process that should measure nothing."""
        helper = process.is_importing_script() or torch.utils.data.get_worker_info() is not None
        return None if helper or config.disabled() else store.part(Monitor)

    def __init__(self, store: Store) -> None:
        self.store, self._generation = store, store.generation
        self.log, self.scalars = store.part(Log), store.part(Scalars)
        self.has_framework = False
        self.named: dict[str, int] = {}  # the serial numbers of the models that it times
        self.on_training: Callable[[], None] | None = None  # called at the first sign of it
        self._compiler = Compiler()  # now, since a program compiles before it first trains
        self._collector: CycleCollector | None = None
        self._is_awake = False
        self.find_loops(False)
        store.sources.append(lambda: parallelism.read(store) if self.finds_loops else {})
        store.refreshers.append(self._refresh)
        store.closers.append(self.close)
        probes.attach(self)

    def alive(self) -> bool:
        return self.store.generation is self._generation

    def find_loops(self, wanted: bool = True) -> None:
        """Count the loops that nobody declares, and show their loss."""
        self.finds_loops = wanted
        self.log.note(Watching, wanted)

    def await_training(self, action: Callable[[], None]) -> None:
        self.on_training = action
        probes.forget_learner()

    def trains(self) -> None:
        if action := self.on_training:
            self.on_training = None
            action()

    def watch(self, module: object, name: str, on_call: Callable[..., None] | None = None) -> None:
        """Time `module` as `name`, in place of an earlier model. `on_call` sees its arguments."""
        model = models.Model.of(module)
        model.on_call = on_call or model.on_call
        models.forget_forms()  # it may be called within any model
        self.named[name] = model.serial
        models.watched.intersection_update(n for m in probes.monitors for n in m.named.values())
        models.watched.add(model.serial)
        weakref.finalize(model.module(), models.watched.discard, model.serial)
        if self.log.admits(name):
            self.log.note(Named, name, model.serial)

    def leave_to_framework(self, *how: object) -> None:
        """A callback declares the loops until `take_back`. `how` is the rest of `Framework`."""
        self.has_framework = True
        self.log.note(Framework, True, *how)

    def take_back(self) -> None:
        if self.has_framework:
            self.has_framework = False
            self.log.note(Framework, False)

    def wake(self) -> None:
        """Start what costs a thread or time in the background. Until now only the probes ran."""
        if not self._is_awake:
            self._is_awake = True
            polls = Polls(self.store, self.alive, self._compiler)
            polls.on_training_thread += [self.scalars.collect, follower.read]
            from_afar = partial(self.scalars.collect, on_any_thread=True)
            polls.in_background.append(partial(follower.read_if_absent, from_afar))
            try:
                self._collector = CycleCollector(self.store, self.alive)
            except (AttributeError, TypeError) as error:
                self.store.faults.report("integration", f"cannot measure collections: {error!r}")
            else:
                polls.in_background.append(self._collector.log_problems)
                gc.callbacks.append(self._collector.callback)

    def close(self) -> None:
        probes.detach(self)
        if not probes.monitors:
            follower.reset()
            passes.reset()
            backward.reset()
            by_hand.weights.reset()
            models.watched.clear()
        if self._collector and self._collector.callback in gc.callbacks:
            gc.callbacks.remove(self._collector.callback)

    def _refresh(self, final: bool) -> None:
        if final and local.thread.learns:
            by_hand.weights.look(local.thread)
        elif final:
            passes.job_ended()
