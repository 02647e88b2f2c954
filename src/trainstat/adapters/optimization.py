from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.stats import OptimizationStats

BeforeAfter = tuple[float | None, float | None]  # None where it was not measured


def reduction(before: float | None, after: float | None) -> float | None:
    return (before - after) / before if before and after is not None else None


def gauges(nodes: BeforeAfter, memory: BeforeAfter, cost: BeforeAfter) -> Changes:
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


def fold(runs: list[OptimizationStats], _: None) -> tuple[Changes, None]:
    last = runs[-1]
    return {
        catalog.OPT_RUNS: len(runs),
        catalog.OPT_FUSED: sum(run.fused_chains for run in runs),
        catalog.OPT_DURATION: [run.optimization_time_us / 1e6 for run in runs],
        **gauges(
            nodes=(last.nodes_before, last.nodes_after),
            memory=(last.memory_before, last.memory_after),
            cost=(last.compute_cost_before, last.compute_cost_after),
        ),
    }, None
