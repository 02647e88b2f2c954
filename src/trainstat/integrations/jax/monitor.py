"""Turns the calls of compiled programs into the events of one store's log."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from msgspec import Struct

from trainstat import exporter
from trainstat.fold import events as e
from trainstat.integrations.jax import loss_value
from trainstat.integrations.jax.device import Call, Follower
from trainstat.integrations.jax.programs import Output, Program, Shapes
from trainstat.integrations.jax.updates import Updates
from trainstat.model.phases import BACKWARD, COMMUNICATION, EVALUATION
from trainstat.model.values import Values
from trainstat.runtime import clock, process, threads, words
from trainstat.store.channel import Channel
from trainstat.store.store import DEFAULT, Store
from trainstat.tracking.log import Log
from trainstat.tracking.threads import Thread, blame, local, serials

_BACKWARD = words.slot(BACKWARD)
_LEAST_EAGER = 3  # gradients outside `jit`; fewer may be a check before training
_MAX_MODELS = 4  # that a step trains, each with a program of its own

current: "Monitor | None" = None


class Usual(Struct):
    """All that it takes to count another call of the program that made the latest step."""

    program: Program
    output: Output
    updates: int
    epoch: e.Epoch
    channel: Channel
    calls: deque[Call]
    show: Callable[[Any], None] | None


class Monitor:
    """What is measured for one store, until it is cleared by `close` or a fork."""

    def __init__(self, store: Store) -> None:
        self.store, self.log = store, store.part(Log)
        self.is_on = True
        self.trained: Shapes = frozenset()
        self.usual: Usual | None = None  # until anything else trains or evaluates
        self.compiled_at = 0.0
        self._follower: Follower | None = None
        self._latest: Program | None = None  # to train
        self._others: dict[Shapes, Program] = {}  # that have trained other weights since
        self._eager: list[float] = []  # when such gradients were taken that are not yet counted
        self._training: e.Epoch | None = None
        self._evaluation: e.Epoch | None = None
        self._evaluated_at = 0.0
        self._evaluator: Thread | None = None  # which stays in that phase between its calls
        self._updates = Updates()
        store.sources.insert(0, self._state_updates)  # before the log is read
        store.refreshers.append(self._refresh)
        store.closers.append(self.close)

    def enter(self, program: Program) -> str | None:
        """Open the phases of a call, and return the outer one."""
        thread, channels, phase = local.thread, self.log.channels, None
        if program.trains:
            if self._training is None:
                self._take_loops()
            if self._evaluation:
                self.end_evaluation()
            thread.open.append(thread.slot)
            thread.record(e.Backward(clock.monotonic(), thread.serial), channels, _BACKWARD)
            phase = BACKWARD
        elif program.takes and self.trained <= program.takes and not self.trained <= program.makes:
            thread.enter(phase := EVALUATION, channels)
        if phase:
            self.usual = None
        if program.is_shared:
            thread.enter(COMMUNICATION, channels)
        return phase

    def leave(self, program: Program, phase: str | None) -> None:
        """Close the phases of a call that has failed, or has run another program."""
        for each in filter(None, (COMMUNICATION * program.is_shared, phase)):
            local.thread.leave(each, self.log.channels)
            blame(phase or each)

    def ran(
        self, program: Program, phase: str | None, began: float, inputs: Sequence[Any], result: Any
    ) -> None:
        """Close the phases of a call, and count it."""
        thread, channels = local.thread, self.log.channels
        is_new = phase == BACKWARD and (program is not self._latest or self._others)
        place = self._train(program, began) if is_new else 1
        now, serial = clock.monotonic(), thread.serial
        if program.output and (phase or program.is_shared):
            output, calls = program.output.of(result), (self._follower or self._follow()).calls
            total = 0 if program.total is None else inputs[program.total]
            show = partial(self._show_loss, program, place, total) if program.has_loss else None
            calls.append((now, output if show else weakref.ref(output), show))
            is_plain = place == 1 and program.total is None and not program.is_shared
            if is_plain and program.updates and (epoch := self._training):
                self.usual = Usual(
                    program, program.output, program.updates, epoch, self.log.channel, calls, show
                )
        if program.is_shared:
            thread.end(e.Left(now, serial, COMMUNICATION), channels)
            now = clock.monotonic()  # in the thread's word, the later time tells the phase
        if phase == BACKWARD:
            thread.end(e.BackwardEnded(now, serial, program.flops), channels)
            if place == 1:
                self._step(program, now, serial)
                if program.updates == 0:
                    self._updates.see(inputs[program.weight])
        elif phase == EVALUATION:
            self._evaluate(program, began, now)
        else:
            thread.record(e.Progressed(now, serial), channels)
            if program.accumulates != 1:
                self._updates.accumulates = program.accumulates

    def ran_again(self, usual: Usual, thread: Thread, result: Any) -> None:
        """`ran`, with few calls: each finds the caches cold."""
        now, program, epoch = clock.monotonic(), usual.program, usual.epoch
        output, serial = usual.output.of(result), thread.serial
        usual.calls.append((now, output if usual.show else weakref.ref(output), usual.show))
        thread.slot = slot = thread.open.pop()
        thread.word[slot], channel = now, usual.channel
        channel.items += (
            e.BackwardEnded(now, serial, program.flops),
            e.Drew(now, serial, epoch, program.samples, program.tokens),
            e.Stepped(now, serial, epoch),
        )
        if (updates := self._updates).applied is not None:
            updates.applied += usual.updates
        if len(channel.items) > channel.limit:
            channel.fold()

    def ran_eagerly(self, loss: Any) -> None:
        """A gradient outside `jit` is a step, unless compiled programs make the steps."""
        if self.trained:
            return
        thread, program = local.thread, Program()
        self._eager.append(now := clock.monotonic())
        if self._training is None and len(self._eager) < _LEAST_EAGER:
            return
        self._take_loops()
        self._begin(self._eager[0])
        self.log.add(e.Backward(now, thread.serial))
        thread.record(e.BackwardEnded(now, thread.serial), self.log.channels)
        while self._eager:
            self._step(program, self._eager.pop(0), thread.serial)
        show = partial(self._show_loss, program, 1, 0)
        (self._follower or self._follow()).calls.append((now, loss, show))
        self.store.faults.warn(
            "cannot count samples, tokens, updates or FLOPs of a gradient that is taken outside "
            "jax.jit. Put the whole step in it"
        )

    def end_evaluation(self) -> None:
        thread, self._evaluator = self._evaluator, None
        epoch, self._evaluation = self._evaluation, None
        if thread:
            thread.leave(EVALUATION, self.log.channels)
        if epoch:
            self.log.add(
                e.Closed(clock.monotonic() if thread else self._evaluated_at, 0, epoch, True)
            )

    def fail(self, error: Exception) -> None:
        """From now on a call is only a sign of progress."""
        process.raise_if_from_signal_handler(error)
        if self.is_on:
            self._stop()
            self.log.note(e.DeviceLost)
            self.store.faults.report(
                "integration",
                f"cannot measure JAX {jax.__version__}: {error!r}. "
                "The job goes on; a newer trainstat may know this version",
            )

    def become_rank(self) -> None:
        if not process.is_importing_script():
            exporter.start_automatically()

    def close(self) -> None:
        global current
        self._stop()
        current = None if current is self else current

    def _stop(self) -> None:
        self.is_on, self.usual = False, None
        if self._follower:
            self._follower.is_on = False
            self._follower.calls.clear()

    def _take_loops(self) -> None:
        """So that PyTorch's probes count no DataLoader too."""
        if self._training is None:
            self.log.note(e.Watching, True)
            self.log.note(e.Framework, True)

    def _begin(self, began: float) -> None:
        if self._training is None:
            self._training = e.Epoch(
                next(serials), began, name=e.TRAIN, stands_in=True, lends_tokens=True
            )
            self.log.add(e.Began(began, local.thread.serial, self._training))
            self.become_rank()

    def _train(self, program: Program, began: float) -> int:
        """The call's place in its step. As in a GAN, calls for other weights join the first."""
        self._begin(max(began, self.compiled_at))
        if self.trained not in (program.trains, frozenset()):
            if program.trains not in self._others and len(self._others) + 1 < _MAX_MODELS:
                self._others[program.trains] = program
                return len(self._others) + 1
            if earlier := self._others.get(program.trains):  # it makes the steps, as now shows
                self._step(earlier, began, local.thread.serial)
            self._updates.weight = None
        self._others.clear()
        latest, self._latest, self.trained = self._latest, program, program.trains
        if program.updates != 0:
            self._updates.accumulates = program.accumulates
        devices = (self._follower or self._follow()).devices = program.devices
        if program.dtype and (
            not latest or (latest.dtype, latest.devices) != (program.dtype, devices)
        ):
            self.log.note(e.RunsOn, devices[0].device_kind, program.dtype, len(devices))
        return 1

    def _step(self, program: Program, now: float, serial: int) -> None:
        if epoch := self._training:
            drew = e.Drew(now, serial, epoch, program.samples, program.tokens)
            self.log.channel.items += drew, e.Stepped(now, serial, epoch)
        if program.updates != 0:
            self._updates.apply(program.updates)

    def _evaluate(self, program: Program, began: float, now: float) -> None:
        thread, channels = local.thread, self.log.channels
        if self._evaluation and not self._evaluator:  # a loop, whose data is part of it
            self._evaluator = thread
        else:
            thread.end(e.Left(now, thread.serial, EVALUATION), channels)
        if not (epoch := self._evaluation):
            epoch = self._evaluation = e.Epoch(next(serials), began, name=e.EVAL, stands_in=True)
            self.log.add(e.Began(began, thread.serial, epoch))
        thread.record(e.Drew(now, thread.serial, epoch, program.samples, program.tokens), channels)
        self.log.add(e.Stepped(now, thread.serial, epoch))
        self._evaluated_at = now

    def _show_loss(self, program: Program, place: int, total: Any, output: Any) -> None:
        passes = self._updates.passes_in_each(are_outside=not program.updates)
        if (loss := loss_value.read(program, output, total, passes)) is not None:
            key = "loss" if place == 1 else f"loss_{place}"
            self.log.add(e.Measured(clock.monotonic(), 0, key, loss))

    def _follow(self) -> Follower:
        follower = self._follower = Follower(self.store, local.thread.serial)
        follower.report()

        def run() -> None:
            try:
                follower.run()
            except Exception as error:  # noqa: BLE001 (another version of JAX)
                self.fail(error)

        threads.start(run, "trainstat-jax")
        return follower

    def _state_updates(self) -> dict[str, Values]:
        if self.is_on and self.trained and (count := self._updates.count()) is not None:
            self.log.add(e.Stated(clock.monotonic(), 0, count))
        return {}

    def _refresh(self, final: bool) -> None:
        if final:
            self.end_evaluation()
            if self._training:
                self.log.note(e.Closed, self._training, False)
        if self.is_on and self._follower:
            self._follower.report()


def measure(store: Store) -> None:
    """Record in `store` from now on, unless the program has an exporter for the default one."""
    global current
    if current and current.store is not store:
        if current.store is not DEFAULT or exporter.is_started(DEFAULT):
            return
        current.close()
    current = store.part(Monitor)


def measure_anew() -> None:
    global current
    current = DEFAULT.part(Monitor)
