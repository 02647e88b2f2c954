"""The five stats types, with the field and method names of the Rust libraries they come from.

A *cumulative* type holds totals so far, so recording it twice changes nothing. An *event* is one
occurrence, so recording it twice counts twice.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

# Rust's widest integer. With this bound no sum of counts can overflow a double.
COUNT_BITS = 128


def as_count(value: Any, field: str) -> int:
    """Return `value` as a plain, non-negative int, or raise an error that names `field`."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"{field} must be an integer, not {value!r}; convert it with int()")
    if count < 0:
        raise ValueError(f"{field} is a count and must be 0 or more, not {count}")
    if count >> COUNT_BITS:
        raise ValueError(f"{field} is a count and must be below 2**{COUNT_BITS}")
    return count


def _as_real(value: Any, field: str) -> float:
    try:
        real = None if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        real = None
    if real is None:
        raise TypeError(f"{field} must be a real number, not {value!r}; convert it with float()")
    # Tuples compare by identity first, so with a single NaN object equal lists stay equal.
    return real if real == real else math.nan


def _as_reals(values: Any, field: str) -> tuple[float, ...]:
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise TypeError(f"{field} must be a list of numbers, not {values!r}")
    return tuple(
        value if type(value) is float and value == value else _as_real(value, f"{field}[{index}]")
        for index, value in enumerate(values)
    )


def _normalise(stats: Struct, declared: type) -> None:
    """Check every field by its annotation, and replace NumPy scalars by Python's own."""
    for field, kind in declared.__annotations__.items():
        convert = as_count if kind is int else _as_real if kind is float else _as_reals
        force_setattr(stats, field, convert(getattr(stats, field), field))


def _reduction(before: float, after: float) -> float:
    return (before - after) / before * 100 if before else 0.0


def _fixed(value: float, decimals: int) -> str:
    """Format like Rust's `{:.N}`, which spells NaN differently from Python."""
    return "NaN" if math.isnan(value) else f"{value:.{decimals}f}"


class MemoryPoolStats(Struct, frozen=True, kw_only=True, gc=False):
    """A buffer pool's totals so far: cumulative. From scirs2-autograd."""

    pool_hits: int = 0
    pool_misses: int = 0
    buffers_returned: int = 0
    total_pooled_memory: int = 0

    def __post_init__(self) -> None:
        # Built once a step, so plain ints are accepted without a call or a loop.
        a, b = self.pool_hits, self.pool_misses
        c, d = self.buffers_returned, self.total_pooled_memory
        if not type(a) is type(b) is type(c) is type(d) is int or (a | b | c | d) >> COUNT_BITS:
            _normalise(self, MemoryPoolStats)

    def hit_ratio(self) -> float:
        """The fraction of requests served from the pool; 0.0 with no requests."""
        return self.pool_hits / max(self.pool_hits + self.pool_misses, 1)


class GcStats(Struct, frozen=True, kw_only=True, gc=False):
    """One tensor collection cycle: an event. From ipfrs-tensorlogic."""

    total_tensors: int = 0
    reachable: int = 0
    collected: int = 0
    freed_bytes: int = 0
    pinned_tensors: int = 0

    def __post_init__(self) -> None:
        a, b, c = self.total_tensors, self.reachable, self.collected
        d, e = self.freed_bytes, self.pinned_tensors
        if (
            not type(a) is type(b) is type(c) is type(d) is type(e) is int
            or (a | b | c | d | e) >> COUNT_BITS
        ):
            _normalise(self, GcStats)

    def collection_rate(self) -> float:
        """The fraction of registered tensors that this cycle reclaimed."""
        return self.collected / max(self.total_tensors, 1)


class OptimizationStats(Struct, frozen=True, kw_only=True, gc=False):
    """One run of a graph optimiser: an event. From torsh-tensor.

    The reductions are percentages: 0.0 when there was nothing before, negative after growth.
    """

    nodes_before: int
    nodes_after: int
    memory_before: int
    memory_after: int
    compute_cost_before: float
    compute_cost_after: float
    fused_chains: int
    optimization_time_us: int

    def __post_init__(self) -> None:
        _normalise(self, OptimizationStats)

    def node_reduction(self) -> float:
        return _reduction(self.nodes_before, self.nodes_after)

    def memory_reduction(self) -> float:
        return _reduction(self.memory_before, self.memory_after)

    def compute_reduction(self) -> float:
        return _reduction(self.compute_cost_before, self.compute_cost_after)

    def __str__(self) -> str:
        """The text of Rust's `Display`."""
        return (
            "Optimization Statistics:\n"
            f"  Nodes: {self.nodes_before} -> {self.nodes_after}"
            f" ({self.node_reduction():.1f}% reduction)\n"
            f"  Memory: {self.memory_before} -> {self.memory_after} bytes"
            f" ({self.memory_reduction():.1f}% reduction)\n"
            f"  Compute Cost: {_fixed(self.compute_cost_before, 2)}"
            f" -> {_fixed(self.compute_cost_after, 2)}"
            f" ({_fixed(self.compute_reduction(), 1)}% reduction)\n"
            f"  Fused Chains: {self.fused_chains}\n"
            f"  Optimization Time: {self.optimization_time_us} μs\n"
        )


class GraphFreezingStats(Struct, frozen=True, kw_only=True, gc=False):
    """One freeze of a graph for inference: an event. From tenflowers-core."""

    nodes_before: int
    nodes_after: int
    constants_folded: int
    training_ops_removed: int
    dead_nodes_removed: int
    memory_savings: int

    def __post_init__(self) -> None:
        _normalise(self, GraphFreezingStats)


class ProfilingStats(Struct, frozen=True, kw_only=True):
    """A run's timings so far: cumulative; zero means not measured. From tensorlogic-train."""

    total_time: float = 0.0
    epoch_times: Sequence[float] = ()
    samples_per_sec: float = 0.0
    batches_per_sec: float = 0.0
    avg_batch_time: float = 0.0
    peak_memory_mb: float = 0.0

    def __post_init__(self) -> None:
        _normalise(self, ProfilingStats)

    def display(self) -> None:
        """Print the summary that the Rust library prints."""
        lines = [
            "\n=== Profiling Statistics ===",
            f"Total time: {_fixed(self.total_time, 2)}s",
            f"Samples/sec: {_fixed(self.samples_per_sec, 2)}",
            f"Batches/sec: {_fixed(self.batches_per_sec, 2)}",
            f"Avg batch time: {_fixed(self.avg_batch_time, 4)}s",
        ]
        if times := self.epoch_times:
            numbers = [time for time in times if not math.isnan(time)]
            lines += [
                "\nEpoch times:",
                f"  Average: {_fixed(sum(times) / len(times), 2)}s",
                f"  Min: {min(numbers, default=math.inf):.2f}s",
                f"  Max: {max(numbers, default=-math.inf):.2f}s",
            ]
        print("\n".join(lines))


Stats = MemoryPoolStats | GcStats | OptimizationStats | GraphFreezingStats | ProfilingStats
