"""The step timing under `track`, `step`, the callbacks and the loops that trainstat finds."""

from trainstat.adapters.loop import Batch, Began, Ended, Step
from trainstat.runtime import clock
from trainstat.store.store import DISCARD, Store
from trainstat.tracking import aside
from trainstat.tracking.timeline import RUNS_LOOP, Timeline

_set_aside = aside.stretches.get


class Stopwatch:
    """Times one epoch, whole or not. Each step starts where the one before it ended."""

    def __init__(self, store: Store, name: str, began: float) -> None:
        self._store, self._name = store, name
        self._opened = self.started = began
        self._samples: int | None = None
        self._in_step = self._had_batch = False
        self._interrupted = False  # by `close` or `remove`, so that the epoch is not whole
        self._open()

    def batch(self, samples: int | None, tokens: int | None, waited: float | None) -> None:
        """Count the step's batch. That happens now, so that a step cut short still counts it."""
        # After `close` or `remove`, only a new batch brings the loop back: the end of an old step
        # must not reach the next run.
        if self._store.channels["loop"].get(self._name) is not self._channel:
            self._interrupted = True
            self._open()
        self._samples = samples
        self._in_step = self._had_batch = True
        self._channel.add(Batch(samples, tokens, waited))

    def another_batch(self, samples: int | None, waited: float) -> None:
        """Count a batch from a second loader, which is part of the same step."""
        self._samples = None if None in (samples, self._samples) else samples + self._samples  # type: ignore[operator]
        self._channel.add(Batch(samples, None, waited))

    def end_step(self, now: float) -> None:
        if self._in_step:
            started, stretches = self.started, _set_aside()
            # Nothing was set aside in most steps, and then the subtraction saves a call.
            plain = not stretches or stretches[-1][0] < started
            duration = now - started if plain else aside.own_time(started, now)
            self._channel.append(Step(now, duration, self._samples))
            self.started, self._in_step = now, False
            timeline = self.timeline
            timeline.steps += 1
            if timeline.on_step:
                timeline.on_step(now)

    def end(self, *, whole: bool) -> None:
        now = clock.monotonic()
        self.end_step(now)
        aside.add(self._opened, now)
        whole = whole and self._had_batch and not self._interrupted
        self._channel.add(Ended(now, now - self._opened if whole else None))

    def _open(self) -> None:
        self._channel = self._store.channel("loop", self._name)
        self._channel.add(Began(self.started))
        self.timeline = self._store.part(Timeline)
        self.timeline.claim(RUNS_LOOP)


class CountedSteps:
    """The loops that call `step`, each timed from one call to the next."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._previous: dict[str, float] = {}

    def step(self, name: str, samples: int, tokens: int | None) -> None:
        timeline = self._store.part(Timeline)
        if timeline.listener:
            timeline.listener.user_stepped()
        if (channel := self._store.channel("loop", name)) is DISCARD:
            return
        timeline.note_progress()
        timeline.end_startup()
        now, previous = clock.monotonic(), self._previous.get(name)
        self._previous[name] = now
        # The first step of an evaluation began with it, not at the last step of the one before.
        if timeline.is_training_thread() and (began := timeline.set_aside_since()):
            previous = max(previous or began, began)
        channel.add(Batch(samples, tokens, timeline.take_wait()))
        channel.add(Step(now, None if previous is None else aside.own_time(previous, now), samples))
        timeline.steps += 1
        if timeline.on_step:
            timeline.on_step(now)

    def forget(self, name: str) -> None:
        self._previous.pop(name, None)
