"""Forward time, which shows a slow rank where DDP makes all step times equal, and device time."""

from msgspec import Struct

from trainstat.fold.books import FORWARD_TIMES, Books
from trainstat.fold.events import TRAIN, Called, DeviceFinished
from trainstat.fold.timeline import Lane, Timeline
from trainstat.model.phases import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER

_PATIENCE = 5  # backward passes, after which a model that was never seen is reported


class Timing(Struct):
    """A named model is timed at each call. With none, all calls before a backward pass add up."""

    timeline: Timeline
    books: Books
    collecting: float = 0.0  # the time in `forward` that was the cycle collector's
    calls: list[tuple[str | None, float | None]] = []  # each open one's name and start
    unnamed: float | None = None
    names: dict[str, int] = {}  # each one's backward passes since it was named, until it is seen
    models: dict[int, str] = {}  # their names
    latest_name: str | None = None
    steps_at: dict[int, int] = {}  # the loops' steps at the ends of a device's sample
    device_phases: dict[str, float] = {}

    def named(self, name: str, model: int) -> None:
        for earlier in [serial for serial, its in self.models.items() if its == name]:
            del self.models[earlier]
        self.models[model], self.names[name] = name, 0

    def called(self, call: Called, lane: Lane) -> None:
        if call.outermost:
            self.calls.clear()
        is_timed = call.grad and lane.phase == FORWARD
        self.calls.append((self.models.get(call.model), self._clock() if is_timed else None))

    def returned(self, *, timed: bool) -> None:
        name, start = self.calls.pop() if self.calls else (None, None)
        if start is not None:
            seconds = max(self._clock() - start, 0.0)
            if name:
                self.latest_name, self.names[name] = name, _PATIENCE
            if timed and name:
                self._observe(name, seconds)
            elif timed and not self.calls:
                self.unnamed = (self.unnamed or 0.0) + seconds

    def backward(self) -> None:
        seconds, self.unnamed = self.unnamed, None
        if seconds is not None and self.books.finds_loops and not self.names:
            self._observe(TRAIN, seconds)
        for name in self.names:
            self.names[name] += 1
            if self.names[name] == _PATIENCE:
                self.books.warnings[f"model {name}"] = (
                    f"the model {name!r} has no forward time, since it was not called with "
                    "gradients outside compiled code. If it is part of a compiled module, pass "
                    "that to instrument()"
                )

    def device_step(self, step: int) -> None:
        self.steps_at = dict([*self.steps_at.items()][-2:]) | {step: self.books.steps}

    def device_finished(self, sample: DeviceFinished, lane: Lane) -> None:
        steps = max(self.steps_at.get(sample.step, 0) - self.steps_at.get(sample.step - 1, 0), 1)
        began = sample.spans[0][0] if sample.spans else sample.time
        asides = [(start, end) for start, end, _ in lane.asides.stretches if start > began]
        self.device_phases = phases = dict[str, float]()
        for time, phase, seconds in sample.spans:
            is_aside = any(start <= time < end for start, end in asides)
            if phase in (FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION) and not is_aside:
                phases[phase] = phases.get(phase, 0.0) + seconds / steps
        name = self.latest_name or (self.books.finds_loops and not self.names and TRAIN)
        if name and FORWARD in phases:
            self._observe(name, phases[FORWARD])

    def _clock(self) -> float:
        # Collector pauses are taken off, since they have an alert of their own.
        return self.timeline.seconds.get(FORWARD, 0.0) - self.collecting

    def _observe(self, name: str, seconds: float) -> None:
        self.books.get(name, FORWARD_TIMES).items.append(seconds)
