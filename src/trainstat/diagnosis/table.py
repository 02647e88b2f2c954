"""Numbers over the last 30 minutes, in bounded memory."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from math import isfinite, nan

KEPT_SECONDS = 1800.0
FINE_SECONDS = 120.0  # for so long there is a row about every 2 s, and then one every 15 s
MAX_COLUMNS = 192
_FINE_GAP, _COARSE_GAP = 1.9, 14.5


class Table:
    """A row for each time and a column for each key. The last row is always the latest."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.columns: dict[Hashable, int] = {}
        self._rows: list[array[float]] = []
        self._coarse = 1  # the rows before this one have been thinned out

    def add(self, time: float, values: Mapping[Hashable, float], *, spare: int = 0) -> None:
        """New keys get a column while more than `spare` are left."""
        times = self.times
        if times and time < times[-1]:  # the clock was set back
            del times[:], self._rows[:]
            self._coarse = 1
        if times and (time == times[-1] or (times[1:] and times[-1] - times[-2] < _FINE_GAP)):
            self._drop(len(times) - 1)
        for key in values:
            self.reserve(key, spare=spare)
        times.append(time)
        self._rows.append(array("d", [values.get(key, nan) for key in self.columns]))
        while times[self._coarse :] and times[self._coarse] < time - FINE_SECONDS:
            if times[self._coarse] - times[self._coarse - 1] < _COARSE_GAP:
                self._drop(self._coarse)
            else:
                self._coarse += 1
        while times[0] < time - KEPT_SECONDS:
            self._drop(0)

    def reserve(self, key: Hashable, *, spare: int = 0) -> None:
        if key not in self.columns and len(self.columns) < MAX_COLUMNS - spare:
            self.columns[key] = len(self.columns)

    def get(self, key: Hashable, row: int = -1) -> float | None:
        values, column = self._rows[row], self.columns.get(key, MAX_COLUMNS)
        return values[column] if column < len(values) and isfinite(values[column]) else None

    def row_at(self, time: float) -> int:
        """The last row up to `time`, or else the first."""
        return max(bisect_right(self.times, time) - 1, 0)

    def points(self, key: Hashable, start: float = 0.0) -> list[tuple[float, float]]:
        rows = range(self.row_at(start), len(self.times)) if key in self.columns else ()
        values = ((self.times[row], self.get(key, row)) for row in rows)
        return [(time, value) for time, value in values if value is not None]

    def increase(self, key: Hashable, start: float, end: float) -> float:
        """How much a counter rose. Between two rows it is taken to rise evenly."""
        return max(self._counter(key, end) - self._counter(key, start), 0.0)

    def _counter(self, key: Hashable, time: float) -> float:
        row = self.row_at(time)
        value = self.get(key, row) or 0.0
        if row + 1 == len(self.times) or time <= self.times[row]:
            return value
        part = (time - self.times[row]) / (self.times[row + 1] - self.times[row])
        return value + part * ((self.get(key, row + 1) or value) - value)

    def _drop(self, row: int) -> None:
        del self.times[row], self._rows[row]
        if row < self._coarse:
            self._coarse = max(self._coarse - 1, 1)
