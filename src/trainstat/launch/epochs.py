"""One profiler's printed forms, each with a part of the picture, put together."""

from collections import Counter
from typing import Any

from trainstat import catalog
from trainstat.stats import ProfilingStats
from trainstat.store.store import Store
from trainstat.text.records import ProfilingEpoch

_MAX_UNLISTED = 10_000  # distinct times, to the hundredth of a second
_RATES = ("batches_per_sec", "avg_batch_time")


class Profiler:
    """Counts each epoch once, whether a block reports it, `epoch_times` does, or both.

    A block's number is no index into the list: a reused callback numbers from 1 again and keeps
    its list, and a resumed run numbers on with a new one. So the two are paired by their times.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._gauges: dict[str, float] = {}
        self._live: dict[str, float] = {}  # rates from the latest block
        self._listed: tuple[float, ...] = ()
        self._unlisted: Counter[str] = Counter()  # the times of blocks that no list has shown yet
        self._number = 0  # of the latest block
        self._position = 0  # of that block in the list, counting from 1, or a little before it

    def stats(self, fields: dict[str, Any]) -> None:
        stats = ProfilingStats(**fields)
        if times := tuple(stats.epoch_times):
            self._list(times)
        # The `Display` text has no peak memory, which says nothing against an earlier one.
        peak = fields.get("peak_memory_mb", self._gauges.get("peak_memory_mb", 0.0))
        self._gauges = {**fields, "peak_memory_mb": peak}
        self._gauges.pop("epoch_times", None)
        # The library leaves its rates at zero until training ends.
        self._live = {rate: self._live[rate] for rate in self._live if not fields.get(rate)}
        self._show()

    def epoch(self, block: ProfilingEpoch) -> None:
        gap = block.epoch - self._number if block.epoch > self._number else max(block.epoch, 1)
        self._number, self._position = block.epoch, self._position + gap
        time = _rounded(block.time)
        # The list comes first if it is printed to stderr and that is read first.
        nearby = self._listed[self._position - 1 : self._position - 1 + gap]
        if time not in map(_rounded, nearby):
            self._observe([block.time])
            self._unlisted[time] += 1
            if len(self._unlisted) > _MAX_UNLISTED:
                del self._unlisted[next(iter(self._unlisted))]
        rate = block.batches / block.time if block.time > 0 else 0.0
        self._live = dict(zip(_RATES, (rate, block.avg_batch_time), strict=True))
        self._show()

    def _list(self, times: tuple[float, ...]) -> None:
        known = len(self._listed)
        if times[:known] != self._listed:  # a new profiler
            known = 0
            self._position = self._number = self._number if self._unlisted else 0
        self._listed = times
        self._observe([time for time in times[known:] if not self._pair(time) and time])

    def _pair(self, time: float) -> bool:
        """Whether a block has counted this epoch already."""
        if not self._unlisted or (key := _rounded(time)) not in self._unlisted:
            return False
        self._unlisted[key] -= 1
        if not self._unlisted[key]:
            del self._unlisted[key]
        return True

    def _observe(self, times: list[float]) -> None:
        if times:
            self._store.update(self._name, {catalog.EPOCH_DURATION: times})

    def _show(self) -> None:
        gauges: dict[str, Any] = {**self._gauges, **self._live}
        self._store.record(ProfilingStats(**gauges), self._name)


def _rounded(time: float) -> str:
    return f"{time:.2f}"
