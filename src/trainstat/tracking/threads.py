"""What a thread must know at once, and cannot wait for the fold to work out."""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from trainstat.runtime import clock, words

serials = itertools.count(1)  # of threads, epochs, models and all else that events name
living: dict[int, "Thread"] = {}
on_end: list[Callable[["Thread"], None]] = []

_serials_by_id: dict[int, tuple[int, object]] = {}
_write = words.WORD.pack_into


class Thread:
    def __init__(self) -> None:
        self.serial, self.word = next(serials), words.take()
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()
        self.open = [""]  # its phases
        self.sample: Any = None  # of a device's times, which is marked at each change of phase
        # The phase that the outermost open wrapper began. A module that is called while a batch is
        # loaded, or again during the backward pass, is part of that and no forward pass.
        self.inside: str | None = None
        # The rest belongs to a framework's wrappers.
        self.call: Any = None  # of the outermost module
        self.curious = False  # about the calls within that one
        self.waits = self.stepping = 0  # its open waits for other ranks, and optimiser steps
        self.loss: Any = None  # the program's own, while a framework scales it
        self.microbatches = 1  # into which a pipeline has cut the open step's batch

    def enter(self, phase: str) -> float:
        """Open a phase, and return the time."""
        self.open.append(phase)
        _write(words.memory, self.word, now := clock.monotonic(), phase.encode())
        if self.sample:
            self.sample.mark(now, phase)
        return now

    def leave(self, phase: str) -> float:
        phases = self.open
        if phases[-1] == phase:
            del phases[-1]
        elif phase in phases:
            phases.remove(phase)
        _write(words.memory, self.word, now := clock.monotonic(), phases[-1].encode())
        if self.sample:
            self.sample.mark(now, phases[-1])
        return now

    def now(self) -> float:
        """The time, for progress that changes no phase."""
        _write(words.memory, self.word, now := clock.monotonic(), self.open[-1].encode())
        return now


class _Ending:
    """Python drops a thread's local values when it ends."""

    def __init__(self, thread: Thread) -> None:
        self._thread = living[thread.serial] = thread

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then, our modules may have been emptied
            thread = living.pop(self._thread.serial)
            words.give_back(thread.word)
            thread.word = 0
            for action in [*on_end]:
                action(thread)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = Thread()
        self.ending = _Ending(self.thread)


local = _Local()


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


def blame(error: object, phase: str) -> None:
    """Note on an exception the innermost phase that it left, for the story of a crash."""
    if isinstance(error, BaseException) and not isinstance(error, StopIteration):
        vars(error).setdefault("_trainstat_phase", phase)
