from trainstat import catalog
from trainstat.adapters.optimization import reduction
from trainstat.model.values import Changes
from trainstat.stats import GraphFreezingStats


def fold(runs: list[GraphFreezingStats], _: None) -> tuple[Changes, None]:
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
