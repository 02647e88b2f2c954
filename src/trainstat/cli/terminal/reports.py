"""What ranks report by name: loops, logged values, pools, GC, optimisation and freezing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from trainstat.cli.terminal.formats import change, count, duration, number, percent, precise, size
from trainstat.cli.terminal.widgets import BAD, Column, Grid, hit_share
from trainstat.model.status import Rank


class _Kind(NamedTuple):
    field: str
    title: str
    columns: list[Column]
    # Chooses the rank that stands for all in a run's table: the first with the highest.
    oddness: Callable[[Any], float] = lambda item: 0


_KINDS = (
    _Kind(
        "loops",
        "Loop",
        [
            ("Steps", lambda loop: count(loop.steps)),
            ("Steps/s", lambda loop: number(loop.steps_per_second)),
            ("Step time", lambda loop: duration(loop.step_seconds)),
            ("Data wait", lambda loop: percent(loop.data_wait_share)),
            ("Samples/s", lambda loop: number(loop.samples_per_second)),
            ("Tokens/s", lambda loop: number(loop.tokens_per_second)),
            ("Epochs", lambda loop: count(loop.epochs)),
        ],
        lambda loop: int(4 * (loop.data_wait_share or 0)),
    ),
    _Kind(
        "scalars",
        "Logged",
        [
            ("Key", lambda scalar: scalar.key),
            ("Latest", lambda s: precise(s.value) or ("not finite" if s.nonfinite else None)),
            (
                "NaN or infinite",
                lambda s: Text(f"{s.nonfinite:,.0f}", BAD) if s.nonfinite else None,
            ),
        ],
        lambda scalar: scalar.nonfinite,
    ),
    _Kind(
        "pools",
        "Pool",
        [
            ("Recent hits", lambda pool: hit_share(pool.recent_hit_share)),
            ("All hits", lambda pool: percent(pool.hit_share)),
            ("Misses", lambda pool: count(pool.misses)),
            ("Memory", lambda pool: size(pool.memory_bytes)),
            ("Peak", lambda pool: size(pool.peak_memory_bytes)),
            ("Retries", lambda pool: count(pool.retries)),
            ("Out of memory", lambda pool: count(pool.out_of_memory_errors)),
        ],
        lambda pool: 0 if pool.recent_hit_share is None else int(20 * (1 - pool.recent_hit_share)),
    ),
    _Kind(
        "gc",
        "GC",
        [
            ("Cycles", lambda gc: count(gc.cycles)),
            ("Tensors", lambda gc: count(gc.tensors)),
            ("Last collected", lambda gc: percent(gc.collected_share)),
            ("Freed", lambda gc: size(gc.freed_bytes)),
            ("Paused", lambda gc: duration(gc.pause_seconds)),
        ],
    ),
    _Kind(
        "optimizations",
        "Optimisation",
        [
            ("Runs", lambda run: count(run.runs)),
            ("Nodes", lambda run: change(count, run.nodes_before, run.nodes_after)),
            ("Memory", lambda run: change(size, run.memory_before_bytes, run.memory_after_bytes)),
            ("Compute saved", lambda run: percent(run.compute_reduction)),
            ("Fused", lambda run: count(run.fused_chains)),
        ],
    ),
    _Kind(
        "freezings",
        "Freezing",
        [
            ("Runs", lambda run: count(run.runs)),
            ("Nodes", lambda run: change(count, run.nodes_before, run.nodes_after)),
            ("Saved", lambda run: size(run.memory_savings_bytes)),
            ("Folded", lambda run: count(run.constants_folded)),
            ("Training ops", lambda run: count(run.training_ops_removed)),
            ("Dead nodes", lambda run: count(run.dead_nodes_removed)),
        ],
    ),
)


def reports(ranks: Sequence[Rank]) -> Iterator[Grid]:
    """A table for each kind that these ranks report, with a row for every name."""
    for kind in _KINDS:
        if rows := _rows(kind, ranks):
            columns: list[Column] = [
                ("Name", lambda row: row.item.name),
                ("On rank", lambda row: row.rank if len(ranks) > 1 else None),
                *map(_of_item, kind.columns),
            ]
            yield Grid(columns, rows, kind.title)


class _Row(NamedTuple):
    rank: str
    item: Any


def _rows(kind: _Kind, ranks: Sequence[Rank]) -> list[_Row]:
    rows: dict[tuple[str, str], _Row] = {}
    for rank in ranks:
        for item in getattr(rank, kind.field):
            name = item.name, getattr(item, "key", "")
            if name not in rows or kind.oddness(item) > kind.oddness(rows[name].item):
                rows[name] = _Row(rank.rank, item)
    return list(rows.values())


def _of_item(column: Column) -> Column:
    heading, cell = column
    return heading, lambda row: cell(row.item)
