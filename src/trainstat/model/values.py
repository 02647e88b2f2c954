"""The values of one name's metrics, and how each kind of metric takes a change."""

import math
import operator
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from trainstat.catalog import EPOCH_DURATION, Metric


class Histogram(Struct, frozen=True, array_like=True):
    counts: tuple[int, ...]  # cumulative, one per bucket and then +Inf
    sum: float


class Labelled(Struct, frozen=True):
    """One series of a metric that has labels beside `name`."""

    metric: Metric
    labels: tuple[str, ...]  # their values, in the catalogue's order


Key = Metric | Labelled
Values = dict[Key, Any]
# A counter takes an increment, a gauge its new value, a histogram a list of observations.
# None means not measured: it removes a gauge and leaves the other kinds as they are.
Changes = Mapping[Any, float | Sequence[float] | None]


def metric_of(key: Key) -> Metric:
    return key.metric if isinstance(key, Labelled) else key


def apply(values: Values, changes: Mapping[Any, Any]) -> Values:
    """Return `values` after `changes`. No change lowers a total or makes a value non-finite."""
    values = values.copy()
    for key, change in changes.items():
        metric = metric_of(key)
        if metric.kind == "gauge":
            if change is not None and math.isfinite(change):
                values[key] = change + 0  # adding zero turns -0.0 into 0.0
            else:
                values.pop(key, None)
        elif change is None:
            continue
        elif metric.kind == "histogram":
            values[key] = _observe(values.get(key), metric.buckets, change)
        elif change >= 0 and math.isfinite(total := values.get(key, 0) + change):
            values[key] = total
    return values


def _observe(old: Histogram | None, bounds: Sequence[float], new: Sequence[float]) -> Histogram:
    old = old or Histogram((0,) * (len(bounds) + 1), 0.0)
    kept, total = sorted(new), old.sum + sum(new)
    if kept and not (kept[0] >= 0 and total < math.inf):  # a NaN makes the total one too
        kept, total = [], old.sum
        for observation in sorted(value for value in new if value >= 0):
            if total + observation < math.inf:
                total += observation
                kept.append(observation)
    added = (bisect_right(kept, bound) for bound in (*bounds, math.inf))
    return Histogram(tuple(map(sum, zip(old.counts, added, strict=True))), total)


def merge(values: Values, other: Values) -> None:
    """Add to `values` what another source reports under the same name.

    The other's gauges win, and totals add up. But a loop and a profiler describe the same epochs,
    so there the larger count stands: it never falls, and no epoch is counted twice.
    """
    for key, theirs in other.items():
        ours = values.get(key)
        if ours is None or metric_of(key).kind == "gauge":
            values[key] = theirs
        elif isinstance(ours, Histogram):
            combine: Any = max if key is EPOCH_DURATION else operator.add
            counts = tuple(map(combine, ours.counts, theirs.counts))
            values[key] = Histogram(counts, combine(ours.sum, theirs.sum))
        else:
            values[key] = ours + theirs
