"""A loop's throughput by the clock, so with the evaluations and checkpoints between its steps."""

from collections import deque
from collections.abc import Hashable

from trainstat import catalog as c
from trainstat.diagnosis.table import Table
from trainstat.model.snapshot import Snapshot
from trainstat.model.values import Histogram

WINDOW_SECONDS, WINDOW_STEPS = 30.0, 3  # of a live rank: whichever is longer

_UNITS = ("steps", "samples", "tokens", "flops")  # a step is one batch
Counts = dict[Hashable, float]  # of those, as far as they are measured


class Pace:
    """What the loop has `made` from `start` to `end`: of late, or in all once it has ended."""

    def __init__(self, loop: str) -> None:
        self._loop = loop
        self.made: Counts = {}
        self.start = self.end = self.began = 0.0
        self.mean_step: float | None = None  # seconds by the host's clock, of all whole steps
        self._stated: Counts = {}  # the rates of a profiler, which counts no steps
        self._table = Table()  # the counts at the ends of steps
        # The latest of them, each with its time and the mean step so far.
        self._marks: deque[tuple[float, Counts, float | None]] = deque(maxlen=2)

    def rates(self, seconds: float | None = None) -> Counts:
        """Per second of its own time, or of a longer time that includes it."""
        seconds = seconds or self.end - self.start
        return {u: count / seconds for u, count in self.made.items() if seconds > 0} or self._stated

    def add(self, snapshot: Snapshot, step_seconds: float, flops: float | None) -> None:
        values = snapshot.values[self._loop]
        numbers = {name: v for name, v in values.items() if not isinstance(v, Histogram)}
        if isinstance(timed := values.get(c.STEP_DURATION.name), Histogram):
            self._mark(snapshot, timed, numbers, flops)
        if not self._marks:
            self._stated = _counts(numbers, steps=c.BATCH_RATE, samples=c.SAMPLE_RATE)
            return
        (self.end, self.made, self.mean_step), self.start = self._marks[-1], self.began
        if snapshot.state == "running":
            # The open step counts once it has taken longer than usual.
            self.end = max(self.end, snapshot.heartbeat - step_seconds)
            window = max(WINDOW_SECONDS, WINDOW_STEPS * step_seconds)
            self.start = max(self.end - window, self._table.times[0])
            row = self._table.row_at(self.start)
            units = (unit for unit in self.made if self._table.get(unit, row) is not None)
            self.made = {unit: self._table.increase(unit, self.start, self.end) for unit in units}
        elif snapshot.state == "died" and self.made["steps"] == self._marks[0][1]["steps"] + 1:
            # An exception ends the open step, which may have hung for long and did no work.
            self.end, self.made, self.mean_step = self._marks[0]
        if flops is None:  # a step could not be counted, so what came before it is only a part
            self.made = {unit: count for unit, count in self.made.items() if unit != "flops"}

    def _mark(
        self, snapshot: Snapshot, timed: Histogram, numbers: dict[str, float], flops: float | None
    ) -> None:
        now, known = snapshot.heartbeat, self._marks[-1][1]["steps"] if self._marks else 0
        if (steps := timed.counts[-1]) in (0, known):
            return
        time = numbers.get(c.LAST_STEP.name, now)
        calls_step = c.EPOCH_DURATION.name not in snapshot.values[self._loop]
        is_open = calls_step or bool(numbers.get(c.ACTIVE.name))
        # One batch has no timed step: that of the first call of `step`, or a loader's latest.
        is_fetching = snapshot.activity is not None and snapshot.activity.phase == "data"
        is_ahead = calls_step or (is_open and c.DATA_WAIT.name in numbers and not is_fetching)
        handed = _counts(numbers, samples=c.SAMPLES, tokens=c.TOKENS)
        counts = {unit: count * steps / (steps + is_ahead) for unit, count in handed.items()}
        counts["steps"] = steps
        if flops is not None:  # counted once they are done, and not as a batch is handed out
            counts["flops"] = flops * steps / (steps + calls_step)
        if not known or steps < known:  # a loop that was removed counts from 0 again
            until = now if is_open or snapshot.state == "died" else time
            self.began = min(until - numbers.get(c.ELAPSED.name, 0.0), time - timed.sum)
            self._table = Table()
            self._marks.append((self.began, dict.fromkeys(counts, 0.0), None))
            if now - self.began < WINDOW_SECONDS + timed.sum / steps:  # else it is long past
                self._table.add(self.began, dict.fromkeys(_UNITS, 0.0))
        self._marks.append((time, counts, timed.sum / steps))
        self._table.add(time, counts)


def _counts(numbers: dict[str, float], **metrics: c.Metric) -> Counts:
    return {unit: numbers[m.name] for unit, m in metrics.items() if m.name in numbers}
