"""What a thread must know at once, and cannot wait for the fold to work out."""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from trainstat.fold.events import Entered, Event, Left
from trainstat.model.phases import BACKWARD, COMMUNICATION
from trainstat.runtime import clock, lulls, process, words
from trainstat.store.channel import Channel

POLL_SECONDS = 1.0
MAX_EVENTS = 2048  # in a log
_MANY_EVENTS = 96  # with fewer to fold, steps are long, and mostly wait without the GIL anyway
_LULLS = words.slot(BACKWARD), words.slot(COMMUNICATION)

serials = itertools.count(1)  # of threads, epochs, models and all else that events name
living: dict[int, "Thread"] = {}
pollers: list[Callable[[], object]] = []  # each reads what is safe only on a thread that trains
on_end: list[Callable[["Thread"], None]] = []

_serials_by_id: dict[int, tuple[int, object]] = {}


class Thread:
    """All that a step's wrappers need is in this one object, since each finds the caches cold."""

    __slots__ = (
        *("serial", "word", "slot", "log", "inside", "curious", "call", "trained", "next_poll"),
        *("is_usual", "has_stepped", "loss_is_root", "stepping", "optimizer", "open", "offset"),
        *("native_id", "mark", "waits", "learns", "pretends", "device", "loss", "microbatches"),
        *("ident", "key", "flops"),
    )

    def __init__(self) -> None:
        self.serial, self.offset = next(serials), words.take()
        self.word = words.view(self.offset)
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()
        self.slot = 0  # in its word, of the innermost open phase
        self.open: list[int] = []  # the slots to go back to
        self.is_usual = False  # wrappers may take the short way
        self.log: Any = None  # the items of the one log that the short way appends to
        self.next_poll = 0.0
        self.mark: Callable[[Event], None] | None = None  # has its device note each change of phase
        # The phase that the outermost open wrapper began. A module that is called while a batch is
        # loaded, or again during the backward pass, is part of that and no forward pass.
        self.inside: str | None = None
        self.waits = 0  # for other ranks, that are open
        # The rest belongs to a framework's wrappers.
        self.call: Any = None  # of the outermost module
        self.key = 0  # the sum of the keys of those calls since the latest backward pass
        self.flops: dict[int, int | str | None] = {0: None}  # of a pass, by that sum
        self.curious = False  # about the calls within that one
        self.trained: Any = None  # the first model called with gradients since a backward pass
        self.learns = False  # it has run the latest backward pass
        self.pretends = False  # its own latest was traced, or on tensors that have no values
        self.device: Any = None  # where that loss was, unless on the CPU
        self.loss: Any = None  # the program's own, while a framework scales it
        self.loss_is_root = False  # nothing scaled the latest, and DDP did not wait after it
        self.microbatches = 1  # into which a pipeline has cut the open step's batch
        self.stepping = 0  # its open optimiser steps
        self.optimizer: Any = None  # a weak reference to the latest, and its serial number
        self.has_stepped = False  # since its latest backward pass

    def record(self, event: Event, channels: Iterable[Channel], slot: int | None = None) -> None:
        """Record progress. With a slot, that phase is now the innermost."""
        slot = self.slot = self.slot if slot is None else slot
        self.word[slot] = event.time
        if mark := self.mark:
            mark(event)
        for channel in channels:
            items = channel.items  # `channel.add`, without the call
            items.append(event)
            if len(items) > channel.limit:
                channel.fold()

    def begin(self, phase: str, event: Event, channels: Iterable[Channel]) -> None:
        self.open.append(self.slot)
        self.record(event, channels, words.slot(phase))
        if lulls.waiting and self.slot in _LULLS:
            lulls.begin()

    def end(self, event: Event, channels: Iterable[Channel]) -> None:
        self.record(event, channels, self.open.pop() if self.open else 0)

    def enter(self, phase: str, channels: Iterable[Channel]) -> None:
        self.begin(phase, Entered(clock.monotonic(), self.serial, phase), channels)

    def leave(self, phase: str, channels: Iterable[Channel], *, failed: bool = False) -> None:
        self.end(Left(clock.monotonic(), self.serial, phase), channels)
        if failed:
            blame(phase)

    def poll(self, now: float) -> None:
        self.next_poll = now + POLL_SECONDS
        for poller in pollers:
            poller()


class _Ending:
    """Python drops a thread's local values when it ends."""

    def __init__(self, thread: Thread) -> None:
        self._thread = living[thread.serial] = thread

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then, our modules may have been emptied
            thread = living.pop(self._thread.serial)
            words.give_back(thread.offset)
            thread.offset, thread.word = 0, words.view(0)
            for action in [*on_end]:
                action(thread)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = Thread()
        self.ending = _Ending(self.thread)


def share_words() -> None:
    words.share()
    _find_words()


def _find_words() -> None:
    for thread in [*living.values()]:
        thread.word = words.view(thread.offset)


def _lull_is_coming() -> bool:
    busy = (t for t in [*living.values()] if t.learns and len(t.log or ()) >= _MANY_EVENTS)
    return any(thread.slot not in _LULLS for thread in busy)


lulls.is_coming = _lull_is_coming
local = _Local()
process.in_forked_child(_find_words)
process.in_forked_child(pollers.clear)


def serial_of(thing: object) -> int:
    """A number that stays the same for as long as `thing` lives, and is never another's."""
    key = id(thing)
    if known := _serials_by_id.get(key):
        return known[0]
    serial = next(serials)
    with suppress(TypeError):  # a list, say, is a new one each time
        forget = partial(_serials_by_id.pop, key)
        _serials_by_id[key] = serial, weakref.ref(thing, forget)
    return serial


def task() -> int:
    """Tells the running asyncio task from the others that are alive; 0 outside of any."""
    asyncio: Any = sys.modules.get("asyncio")
    try:
        return id(asyncio.current_task()) if asyncio._get_running_loop() else 0
    except AttributeError:
        return 0


def blame(phase: str) -> None:
    """Note on the exception in flight the innermost phase that it left, for a crash's story."""
    if (error := sys.exc_info()[1]) is not None and not isinstance(error, StopIteration):
        vars(error).setdefault("_trainstat_phase", phase)
