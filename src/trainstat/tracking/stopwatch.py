"""The step timing under `track`, `step` and the frameworks' callbacks."""

import threading
from collections import deque

from trainstat.adapters.loop import Batch, Began, Ended, Step
from trainstat.runtime import clock
from trainstat.store.store import DISCARD, Store


class _Thread(threading.local):
    def __init__(self) -> None:
        # The (start, end) of this thread's finished epochs, without those nested in others.
        self.epochs: deque[tuple[float, float]] = deque(maxlen=1024)


_thread = _Thread()


def own_time(start: float, end: float) -> float:
    """The time from `start` to `end`, less the loops (evaluation, say) that ran within it."""
    seconds = end - start
    epochs = _thread.epochs
    if epochs and epochs[-1][0] >= start:
        seconds -= sum(stop - begin for begin, stop in epochs.copy() if begin >= start)
    return seconds if seconds > 0 else 0.0


class Stopwatch:
    """Times one epoch, whole or not. Each step starts where the one before it ended."""

    def __init__(self, store: Store, name: str, head_start: float = 0.0) -> None:
        self._store, self._name = store, name
        self._opened = self.started = clock.monotonic() - head_start
        self._channel = store.channel("loop", name)
        self._channel.add(Began(self._opened))
        self._epochs = _thread.epochs
        self._samples: int | None = None
        self.in_step = self._had_batch = self._interrupted = False

    def batch(self, samples: int | None, tokens: int | None, waited: float | None) -> None:
        """Count the step's batch. That happens now, so that a step cut short still counts it."""
        channel = self._store.channel("loop", self._name)
        # After `close` or `remove`, only a new batch brings the loop back: the end of an old step
        # must not reach the next run.
        if channel is not self._channel:
            self._channel, self._interrupted = channel, True
            channel.add(Began(self.started))
        self._samples = samples
        self.in_step = self._had_batch = True
        channel.add(Batch(samples, tokens, waited))

    def end_step(self) -> None:
        if self.in_step:
            now, started = clock.monotonic(), self.started
            # Most steps hold no other loop, and then the subtraction saves a call.
            nested = self._epochs and self._epochs[-1][0] >= started
            duration = own_time(started, now) if nested else now - started
            self._channel.add(Step(now, duration, self._samples))
            self.started, self.in_step = now, False

    def end(self, *, whole: bool) -> None:
        self.end_step()
        now = clock.monotonic()
        epochs = self._epochs
        while epochs and epochs[-1][0] >= self._opened:
            epochs.pop()
        epochs.append((self._opened, now))
        whole = whole and self._had_batch and not self._interrupted
        self._channel.add(Ended(now, now - self._opened if whole else None))


class CountedSteps:
    """The loops that call `step`, each timed from one call to the next."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._previous: dict[str, float] = {}

    def step(self, name: str, samples: int, tokens: int | None) -> None:
        if (channel := self._store.channel("loop", name)) is not DISCARD:
            now, previous = clock.monotonic(), self._previous.get(name)
            self._previous[name] = now
            channel.add(Batch(samples, tokens, None))
            channel.add(Step(now, None if previous is None else own_time(previous, now), samples))

    def forget(self, name: str) -> None:
        self._previous.pop(name, None)
