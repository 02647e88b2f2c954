"""The five stats types as metrics: one fold for each."""

from collections.abc import Sequence

from trainstat import catalog, stats
from trainstat.model.values import Changes

# The previous totals, and whether this pool has ever reported memory: Rust's never does.
PoolMemo = tuple[stats.MemoryPoolStats, bool]
Times = Sequence[float]  # of the epochs that are already counted
BeforeAfter = tuple[float | None, float | None]  # None where it was not measured

_CLEARED = stats.MemoryPoolStats()


def pool(totals: list[stats.MemoryPoolStats], memo: PoolMemo | None) -> tuple[Changes, PoolMemo]:
    last, reports_memory = memo or (_CLEARED, False)
    hits = misses = returned = resets = 0
    for now in totals:
        if (
            now.pool_hits < last.pool_hits
            or now.pool_misses < last.pool_misses
            or now.buffers_returned < last.buffers_returned
        ):
            resets += 1
            last = _CLEARED
        hits += now.pool_hits - last.pool_hits
        misses += now.pool_misses - last.pool_misses
        returned += now.buffers_returned - last.buffers_returned
        reports_memory = reports_memory or now.total_pooled_memory > 0
        last = now
    return {
        catalog.POOL_HITS: hits,
        catalog.POOL_MISSES: misses,
        catalog.POOL_RETURNED: returned,
        catalog.POOL_RESETS: resets,
        catalog.POOL_HIT_RATIO: last.hit_ratio() if last.pool_hits or last.pool_misses else None,
        catalog.POOL_MEMORY: last.total_pooled_memory if reports_memory else None,
    }, (last, reports_memory)


def gc(cycles: list[stats.GcStats], _: None) -> tuple[Changes, None]:
    last = cycles[-1]
    gauges: Changes = {
        catalog.GC_TENSORS: last.total_tensors,
        catalog.GC_REACHABLE: last.reachable,
        catalog.GC_PINNED: last.pinned_tensors,
        catalog.GC_RETAINED: max(0, last.total_tensors - last.reachable - last.collected),
        catalog.GC_RATIO: last.collection_rate(),
    }
    return {
        catalog.GC_CYCLES: len(cycles),
        catalog.GC_COLLECTED: sum([cycle.collected for cycle in cycles]),
        catalog.GC_FREED: sum([cycle.freed_bytes for cycle in cycles]),
        # A collector that takes no census of its tensors leaves the total at 0.
        **(gauges if last.total_tensors else dict.fromkeys(gauges)),
    }, None


def reduction(before: float | None, after: float | None) -> float | None:
    return (before - after) / before if before and after is not None else None


def graph_sizes(nodes: BeforeAfter, memory: BeforeAfter, cost: BeforeAfter) -> Changes:
    return {
        catalog.OPT_NODES_BEFORE: nodes[0],
        catalog.OPT_NODES_AFTER: nodes[1],
        catalog.OPT_MEMORY_BEFORE: memory[0],
        catalog.OPT_MEMORY_AFTER: memory[1],
        catalog.OPT_COST_BEFORE: cost[0],
        catalog.OPT_COST_AFTER: cost[1],
        catalog.OPT_NODE_REDUCTION: reduction(*nodes),
        catalog.OPT_MEMORY_REDUCTION: reduction(*memory),
        catalog.OPT_COMPUTE_REDUCTION: reduction(*cost),
    }


def optimization(runs: list[stats.OptimizationStats], _: None) -> tuple[Changes, None]:
    last = runs[-1]
    return {
        catalog.OPT_RUNS: len(runs),
        catalog.OPT_FUSED: sum(run.fused_chains for run in runs),
        catalog.OPT_DURATION: [run.optimization_time_us / 1e6 for run in runs],
        **graph_sizes(
            nodes=(last.nodes_before, last.nodes_after),
            memory=(last.memory_before, last.memory_after),
            cost=(last.compute_cost_before, last.compute_cost_after),
        ),
    }, None


def freezing(runs: list[stats.GraphFreezingStats], _: None) -> tuple[Changes, None]:
    last = runs[-1]
    return {
        catalog.FREEZE_RUNS: len(runs),
        catalog.FREEZE_FOLDED: sum(run.constants_folded for run in runs),
        catalog.FREEZE_TRAINING_OPS: sum(run.training_ops_removed for run in runs),
        catalog.FREEZE_DEAD_NODES: sum(run.dead_nodes_removed for run in runs),
        catalog.FREEZE_NODES_BEFORE: last.nodes_before,
        catalog.FREEZE_NODES_AFTER: last.nodes_after,
        catalog.FREEZE_NODE_REDUCTION: reduction(last.nodes_before, last.nodes_after),
        catalog.FREEZE_SAVINGS: last.memory_savings,
    }, None


def profiling(profiles: list[stats.ProfilingStats], memo: Times | None) -> tuple[Changes, Times]:
    counted = memo or ()
    epochs: list[float] = []
    for profile in profiles:
        if times := profile.epoch_times:
            # A list that does not continue the previous one comes from a new profiler.
            continues = times[: len(counted)] == counted
            epochs += filter(None, times[len(counted) :] if continues else times)
            counted = times
    last = profiles[-1]
    return {
        catalog.ELAPSED: last.total_time or None,
        catalog.SAMPLE_RATE: last.samples_per_sec or None,
        catalog.BATCH_RATE: last.batches_per_sec or None,
        catalog.MEAN_BATCH: last.avg_batch_time or None,
        catalog.PEAK_MEMORY: last.peak_memory_mb * 2**20 or None,
        catalog.EPOCH_DURATION: epochs or None,
    }, counted
