"""The tables of what ranks report by name, for both the page and the terminal."""

from typing import Literal

from msgspec import Struct


class Column(Struct, frozen=True):
    heading: str
    note: str  # what the number covers, or is a share of
    field: str
    format: str  # the name of one that both views have
    # Which rank's value stands for all. Where neither end is worse, the range does.
    worst: Literal["highest", "lowest", "range"] = "highest"
    before: str | None = None  # the field that it changed from
    is_rate: bool = False  # recent for a live rank, and over its whole life for an ended one


CLOCK, STEP_TIME, REQUESTS = "by the clock", "of step time", "of requests"
_NODES = (
    Column("Nodes", "latest", "nodes_after", "count", before="nodes_before"),
    Column("Node reduction", "latest", "node_reduction", "percent", "lowest"),
)

# By the field of a rank: the title, and the columns. The last make way on a narrow terminal.
# fmt: off
TABLES = {
    "loops": ("Loops", (
        Column("Steps", "total", "steps", "count", "lowest"),
        Column("Steps/s", CLOCK, "steps_per_second", "number", "lowest", is_rate=True),
        Column("Step time", "mean", "step_seconds", "duration", is_rate=True),
        Column("Data wait", STEP_TIME, "data_wait_share", "percent", is_rate=True),
        Column("Samples/s", CLOCK, "samples_per_second", "number", "lowest", is_rate=True),
        Column("Tokens/s", CLOCK, "tokens_per_second", "number", "lowest", is_rate=True),
        Column("Epochs", "total", "epochs", "count", "lowest"),
    )),
    "scalars": ("Logged values", (
        Column("Latest", "", "value", "precise", "range"),
        Column("NaN or infinite", "", "nonfinite", "faults"),
    )),
    "pools": ("Pools", (
        Column("Recent hits", REQUESTS, "recent_hit_share", "hits", "lowest"),
        Column("All hits", REQUESTS, "hit_share", "percent", "lowest"),
        Column("Misses", "total", "misses", "count"),
        Column("Memory", "latest", "memory_bytes", "bytes"),
        Column("Peak", "in use", "peak_memory_bytes", "bytes"),
        Column("Retries", "total", "retries", "count"),
        Column("Out of memory", "total", "out_of_memory_errors", "count"),
    )),
    "gc": ("Garbage collection", (
        Column("Tensors", "latest", "tensors", "count"),
        Column("Last collected", "of tensors", "collected_share", "percent", "lowest"),
        Column("Cycles", "total", "cycles", "count"),
        Column("Freed", "total", "freed_bytes", "bytes"),
        Column("Paused", "total", "pause_seconds", "duration"),
    )),
    "optimizations": ("Graph optimisation", (
        *_NODES,
        Column("Memory", "latest", "memory_after_bytes", "bytes", before="memory_before_bytes"),
        Column("Compute saved", "latest", "compute_reduction", "percent", "lowest"),
        Column("Runs", "total", "runs", "count"),
        Column("Fused", "total", "fused_chains", "count", "lowest"),
    )),
    "freezings": ("Graph freezing", (
        *_NODES,
        Column("Saved", "latest", "memory_savings_bytes", "bytes", "lowest"),
        Column("Runs", "total", "runs", "count"),
        Column("Folded", "total", "constants_folded", "count", "lowest"),
        Column("Training ops", "total", "training_ops_removed", "count", "lowest"),
        Column("Dead nodes", "total", "dead_nodes_removed", "count", "lowest"),
    )),
}
# fmt: on
