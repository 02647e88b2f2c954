"""`instrument`, and the monitor that turns what the probes see into one store's metrics."""

import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trainstat.integrations.torch import probes, sites  # noqa: F401 (`sites` declares the probes)
from trainstat.integrations.torch.compiler import Compiler
from trainstat.integrations.torch.device import DeviceTimer
from trainstat.integrations.torch.finder import LoopFinder
from trainstat.integrations.torch.forward import ForwardTimes, unwrapped
from trainstat.integrations.torch.garbage import CycleCollector
from trainstat.integrations.torch.patching import RAISED, Args, Kwargs
from trainstat.integrations.torch.polling import Polls
from trainstat.integrations.torch.sites.data import Epoch
from trainstat.model.labels import as_label
from trainstat.registry import Registry, store_of
from trainstat.runtime import config, process
from trainstat.store.store import Store
from trainstat.tracking.scalars import Scalars
from trainstat.tracking.timeline import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    FORWARD,
    OPENS_PHASE,
    OPTIMIZER,
    RUNS_BACKWARD,
    RUNS_LOOP,
    WAITING,
    Timeline,
)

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
            monitor.forward_times.watch(model, name)
            monitor.finder.name = monitor.finder.name or name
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
        self.timeline, self.scalars = store.part(Timeline), store.part(Scalars)
        self.forward_times = ForwardTimes(store)
        self.finder = self.timeline.listener = LoopFinder(store, self.forward_times)
        # Whoever runs the loop: the finder, or a framework's callback for as long as it trains.
        self.driver: Any = self.finder
        self.on_training: Callable[[], None] | None = None  # called at the first sign of it
        self._device_timer = DeviceTimer(store, self.timeline, self.forward_times.observe)
        self._compiler = Compiler()  # now, since a program compiles before it first trains
        self._polls: Polls | None = None
        self._collector: CycleCollector | None = None
        self._device: Any = None  # where the loss is
        self._gpu: Any = None
        self._stepping: list[int] = []  # the ids of the optimisers that are within their step
        self._had_optimizer = self._updated = False
        store.closers.append(self.close)
        probes.attach(self)

    def alive(self) -> bool:
        return self.store.generation is self._generation

    def wake(self) -> None:
        """Start what costs a thread or time in the background. Until now only the probes ran."""
        if self._polls is None:
            self._polls = Polls(self.store, self.alive, self._compiler)
            self._polls.on_training_thread += [self.scalars.collect, self._device_timer.collect]
            self.timeline.on_step = self._polls.tick
            try:
                self._collector = CycleCollector(self.store, self.alive)
            except (AttributeError, TypeError) as error:
                self.store.faults.report("integration", f"cannot measure collections: {error!r}")
            else:
                self._polls.in_background.append(self._collector.log_problems)
                gc.callbacks.append(self._collector.callback)

    def drive(self, driver: Any) -> None:
        """Have `driver` told of each loss, update and gradient norm. None gives that back."""
        self.finder.pause(driver is not None)
        self.driver = driver or self.finder

    def close(self) -> None:
        probes.detach(self)
        self.timeline.listener = self.timeline.on_step = self.timeline.on_change = None
        if self._collector and self._collector.callback in gc.callbacks:
            gc.callbacks.remove(self._collector.callback)

    # The rest is called by the probes, on whichever thread the program calls PyTorch.

    def enter(self, phase: str) -> None:
        if phase == CHECKPOINT:
            self.finder.evaluation.end()
        self.timeline.enter(phase)

    def leave_probes(self) -> None:
        self.forward_times.close_all()
        for phase in (WAITING, BACKWARD, FORWARD, OPTIMIZER, DATA):
            self.timeline.leave(phase)

    def joining_group(self) -> None:
        self._training()

    def batch_requested(self, epoch: Epoch | None) -> bool:
        if not self.timeline.takes_probes():
            return False
        if epoch and self.driver is self.finder:
            if self not in epoch.feeds:
                epoch.feeds[self] = self.finder.found_feed(epoch.loader, epoch.made, epoch.set_up)
            epoch.feeds[self].requested()
        self.timeline.enter(DATA)
        return True

    def batch_arrived(self, epoch: Epoch | None, batch: object) -> None:
        self.timeline.leave(DATA)
        if epoch and (feed := epoch.feeds.get(self)):
            feed.fetched(batch, epoch.size)

    def forward_began(self, module: Any, args: Args, kwargs: Kwargs, outermost: bool) -> Any:
        if not (self.timeline.takes_probes() or self._returns_to_main_thread()):
            return None
        module, trains = unwrapped(module), torch.is_grad_enabled()
        model, evaluates = self.forward_times.find(module), False
        if outermost:
            if self.driver is self.finder:
                evaluates = self.finder.forward(module, trains, args, kwargs, watched=bool(model))
                model = model or self.forward_times.find(module)  # the finder may have chosen it
            if self._gpu and trains and self._updated:
                self._updated = False
                self._device_timer.new_step(self._gpu)
        if model and model.open:
            model = None  # DDP or `torch.compile` calls the model that it wraps
        if not (model or outermost):
            return None
        if model and model.on_call:
            model.on_call(module, args, kwargs)
        self.timeline.enter(FORWARD)
        if not model:
            return None, None, 0.0, evaluates
        model.open, account = True, self.timeline.innermost()
        timed = account if trains and account.phase == FORWARD else None
        # Collector pauses are taken off, since they have an alert of their own.
        return model, timed, account.seconds - CycleCollector.paused_seconds, evaluates

    def forward_ended(self, call: Any, result: object) -> None:
        model, account, before, evaluates = call
        self.timeline.leave(FORWARD)
        if model:
            model.open = False
            if account and result is not RAISED:
                seconds = account.seconds - CycleCollector.paused_seconds - before
                self.forward_times.ran(model, seconds)
        if evaluates:
            self.finder.evaluated()
        if self._polls and self.timeline.since >= self._polls.next_tick:
            self._polls.tick(self.timeline.since)

    def backward_began(self, loss: Any, trains: bool) -> None:
        if self.timeline.claim(RUNS_BACKWARD if trains else OPENS_PHASE):
            if trains:
                if self.on_training:
                    self._training()
                if (device := getattr(loss, "device", None)) != self._device:
                    self._runs_on(device)
                self.forward_times.backward()
                if not (device and loss.numel() == 1):
                    loss = None  # a pipeline stage starts from its activations, which are no loss
                elif self.forward_times.device == "cpu" and type(loss) is torch.Tensor:
                    loss = loss.item()  # the shortest way, where there is no device to wait for
                self.driver.backward(loss)
            self.timeline.enter(BACKWARD)

    def gradients_awaited(self) -> None:
        self.timeline.enter_from_any_thread(WAITING)

    def backward_ended(self, *, waited: bool, trains: bool) -> None:
        if self.timeline.is_training_thread():
            if waited:
                self.timeline.leave(WAITING)
            self.timeline.leave(BACKWARD)
            if trains and self.driver is self.finder:
                self.finder.backward_ended(within_optimizer=bool(self._stepping))
            # A compiled optimiser is never seen, and then each backward pass ends a step.
            self._updated |= trains and not self._had_optimizer
            if self._polls and self.timeline.since >= self._polls.next_tick:
                self._polls.tick(self.timeline.since)

    def optimizer_began(self, optimizer: object) -> None:
        if self.timeline.claim(RUNS_BACKWARD):
            if self.on_training:
                self._training()
            if id(optimizer) in self._stepping:  # its last step raised, or calls its base class's
                self._stepping.remove(id(optimizer))
                self.timeline.leave(OPTIMIZER)
            if self.finder.evaluation.pending:
                self.finder.evaluation.end()
            self._stepping.append(id(optimizer))
            self.timeline.enter(OPTIMIZER)

    def optimizer_ended(self, optimizer: Any) -> None:
        if self.timeline.is_training_thread() and id(optimizer) in self._stepping:
            self._stepping.remove(id(optimizer))
            self.timeline.leave(OPTIMIZER)
            self._had_optimizer = self._updated = True
            if not self._stepping:
                self.driver.updated(optimizer)

    def clipped(self, norm: Any) -> None:
        # The norm of sharded gradients is itself sharded, and would need a collective.
        if self.timeline.is_training_thread() and type(norm) is torch.Tensor:
            self.driver.clipped(norm)

    def _returns_to_main_thread(self) -> bool:
        """A prefetching thread draws the first batch, and so is taken for the training thread."""
        trains = threading.current_thread() is threading.main_thread() and torch.is_grad_enabled()
        return trains and self.timeline.claim(RUNS_LOOP) and self.timeline.takes_probes()

    def _runs_on(self, device: Any) -> None:
        self.timeline.end_startup()
        self._device, self.forward_times.device = device, device and device.type
        self._gpu = device if self.forward_times.device == "cuda" else None
        if self._gpu:
            self._device_timer.name(device)

    def _training(self) -> None:
        if self.on_training:
            announce, self.on_training = self.on_training, None
            announce()
