"""A run's charts: its figures are noted as time passes, and drawn on request."""

from collections import defaultdict
from collections.abc import Hashable
from typing import cast

from trainstat import catalog
from trainstat.diagnosis.table import Table
from trainstat.diagnosis.trail import Trail
from trainstat.model.status import Chart, Line
from trainstat.outputs.status import figures, names

MAX_POINTS, MAX_LINES = 121, 8

# By the first half of a column's key: the chart's key, title and unit. The second labels a line.
_CHARTS = {
    "samples": ("throughput", "Throughput", "samples/s"),
    "steps": ("throughput", "Throughput", "steps/s"),
    "loss": ("loss", "Loss", ""),
    "data_wait": ("data_wait", "Waiting for data", "share"),
    "memory": ("memory", "Memory", "bytes"),
    "pool_hits": ("pool_hits", "Pool hits", "share"),
}


def note(table: Table, trails: list[Trail], now: float) -> None:
    """Add a row for the ranks that are reporting."""
    loops = figures.main_loops(trails)
    memory = [trail.fact(catalog.RANK_MEMORY) for trail in trails]
    row: dict[Hashable, float | None] = {
        ("samples", "all ranks"): figures.total(
            {t: x.samples_per_second for t, x in loops.items()}
        ),
        ("steps", "mean"): figures.mean([loop.steps_per_second for loop in loops.values()]),
        ("loss", "mean"): figures.loss(trails),
        ("data_wait", "mean"): figures.mean([loop.data_wait_share for loop in loops.values()]),
        ("memory", "largest rank"): max(filter(None, memory), default=None),
    }
    for key in row:
        table.reserve(key)
    pools: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for trail in trails:
        for name in trail.latest.values:
            if (catalog.POOL_MISSES, name) in trail.table.columns:
                pools[name].append(names.requests(trail, name, names.POOL_SECONDS))
    for name, counts in pools.items():
        hits, requests = map(sum, zip(*counts, strict=True))
        row["pool_hits", name] = names.ratio(hits, requests)
    table.add(now, {key: value for key, value in row.items() if value is not None})


def draw(table: Table) -> tuple[tuple[float, ...], tuple[Chart, ...]]:
    """The times, spread evenly, and the charts that have a value at any of them."""
    if not table.times:
        return (), ()
    first, last = table.times[0], table.times[-1]
    gap = (last - first) / (MAX_POINTS - 1)
    rows = sorted({table.row_at(last - index * gap + 1e-3) for index in range(MAX_POINTS)})
    lines: defaultdict[str, list[Line]] = defaultdict(list)
    for key in table.columns:
        kind, label = cast(tuple[str, str], key)
        values = [table.get(key, row) for row in rows]
        if any(value is not None for value in values):
            short = (None if value is None else float(f"{value:.6g}") for value in values)
            lines[kind].append(Line(label, tuple(short)))
    if "samples" in lines:
        lines.pop("steps", None)
    charts = (Chart(*_CHARTS[kind], _lowest(lines[kind])) for kind in _CHARTS if kind in lines)
    return tuple(round(table.times[row], 3) for row in rows), tuple(charts)


def _lowest(lines: list[Line]) -> tuple[Line, ...]:
    """Of too many pools, those with the lowest latest hit share."""

    def latest(line: Line) -> float:
        return next(value for value in reversed(line.values) if value is not None)

    return tuple(sorted(sorted(lines, key=latest)[:MAX_LINES], key=lambda line: line.label))
