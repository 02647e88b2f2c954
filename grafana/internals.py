from panels import Column, Folded, board, graph, listing, number, spread, worst
from queries import MISS_RATIO, REQUESTS

# A metric that shows whether a run has anything for each row.
ROWS = {
    "Memory pools": "$pool_hits_total",
    "Tensor collection": "$gc_cycles_total",
    "CUDA allocator": "$pool_allocation_retries_total",
    "Tensor counts": "$gc_tensors",
    "Python's collector": "$gc_pause_seconds_count",
    "Compilation": "$compile_runs_total",
    "Graph optimisation": "$optimization_runs_total",
    "Graph freezing": "$freeze_runs_total",
}


def reporting(row):
    ranks = f"count(count by (rank) (last_over_time({ROWS[row]}[$__range])))"
    return f'label_replace({ranks}, "row", "{row}", "", "")'


def latest(title, metric, unit="short"):
    # Ranks usually optimise the same graph, so a sum would count each event once per rank.
    return Column(title, f"quantile by (name) (0.5, ${metric})", unit)


BOARD = board(
    "internals",
    "Inside one run's runtime: memory pools, tensor collection, compilation and graph passes.",
    "trainstat_pool_hits_total|trainstat_gc_cycles_total|trainstat_optimization_runs_total"
    "|trainstat_freeze_runs_total|trainstat_compile_runs_total",
    number(
        "Ranks that report each row",
        "A row that is not named here has nothing for this run. Those that few jobs report start"
        " folded.",
        "none",
        " or ".join(map(reporting, ROWS)),
        by="row",
        width=24,
    ),
    "Memory pools",
    graph(
        "Miss ratio",
        "Share of recent requests that needed a new allocation. A gap between the lines means that"
        " only some ranks are affected.",
        "percentunit",
        spread(MISS_RATIO),
        width=12,
    ),
    graph(
        "Pools that miss most",
        "The five pools with the highest miss ratio over the time range.",
        "percentunit",
        worst(MISS_RATIO),
        width=12,
    ),
    graph(
        "Pool traffic",
        "Summed over the ranks. Fewer returns than requests mean that buffers are not coming back.",
        "ops",
        {
            "{{name}} requests": f"sum by (name) ({REQUESTS})",
            "{{name}} returns": "sum by (name) (rate($pool_buffers_returned_total[]))",
            "{{name}} misses": "sum by (name) (rate($pool_misses_total[]))",
        },
    ),
    graph(
        "Pool memory", "Memory that each rank's pool holds.", "bytes", spread("$pool_memory_bytes")
    ),
    graph(
        "Pool resets",
        "Times that the pools have been cleared so far, summed over the ranks.",
        "none",
        {"{{name}}": "sum by (name) ($pool_resets_total)"},
    ),
    "Tensor collection",
    graph(
        "Collection cycles",
        "Cycles a second on each rank.",
        "ops",
        spread("rate($gc_cycles_total[])"),
    ),
    graph(
        "Tensors collected",
        "Tensors reclaimed a second on each rank.",
        "cps",
        spread("rate($gc_collected_tensors_total[])"),
    ),
    graph(
        "Memory freed",
        "Memory reclaimed a second on each rank.",
        "binBps",
        spread("rate($gc_freed_bytes_total[])"),
    ),
    Folded(
        "CUDA allocator",
        graph(
            "Peak tensor memory",
            "The most that tensors have used on each CUDA device. The rest of the pool is cache.",
            "bytes",
            spread("$pool_peak_memory_bytes"),
        ),
        graph(
            "Allocation retries",
            "So far, on the five CUDA devices with most. Each empties the cache and synchronises.",
            "none",
            worst("max_over_time($pool_allocation_retries_total[])"),
        ),
        graph(
            "Out-of-memory errors",
            "So far, on the five CUDA devices with most. Errors that the program caught count too.",
            "none",
            worst("max_over_time($pool_out_of_memory_errors_total[])"),
        ),
    ),
    Folded(
        "Tensor counts",
        graph(
            "Retained tensors",
            "Unreachable but not collected, on the five ranks with most. A steady rise is a leak.",
            "short",
            worst("max_over_time($gc_retained_tensors[])"),
        ),
        graph(
            "Tensors",
            "In the latest cycle of the average rank. Pinned tensors are exempt from collection.",
            "short",
            {
                "{{name}} registered": "avg by (name) ($gc_tensors)",
                "{{name}} reachable": "avg by (name) ($gc_reachable_tensors)",
                "{{name}} pinned": "avg by (name) ($gc_pinned_tensors)",
            },
        ),
        graph(
            "Collection ratio",
            "Share of the tensors that the latest cycle reclaimed.",
            "percentunit",
            spread("$gc_collection_ratio"),
        ),
    ),
    Folded(
        "Python's collector",
        graph(
            "Collector pauses",
            "Share of time stopped by Python's cycle collector, on the five ranks that lose most.",
            "percentunit",
            worst("rate($gc_pause_seconds_sum[])"),
            width=12,
        ),
        graph(
            "Pause length",
            "Over all ranks. The longest is the upper bound of its histogram bucket.",
            "s",
            {
                "longest": "histogram_quantile(1, sum by (le) (rate($gc_pause_seconds_bucket[])))",
                "mean": "sum(rate($gc_pause_seconds_sum[])) / sum(rate($gc_pause_seconds_count[]))",
            },
            width=12,
        ),
    ),
    Folded(
        "Compilation",
        graph(
            "Compilations",
            "By torch.compile so far on each rank. A count that keeps rising means recompilation.",
            "none",
            spread("$compile_runs_total"),
            width=12,
        ),
        graph(
            "Compile time",
            "Time spent in torch.compile so far on each rank.",
            "s",
            spread("$compile_seconds_total"),
            width=12,
        ),
    ),
    Folded(
        "Graph optimisation",
        listing(
            "Optimisations",
            "On the median rank. Runs and fused chains are totals; sizes are from the latest run.",
            {"name": "Graph"},
            [
                latest("Runs", "optimization_runs_total"),
                latest("Fused chains", "optimization_fused_chains_total"),
                latest("Nodes before", "optimization_nodes_before"),
                latest("Nodes after", "optimization_nodes_after"),
                latest("Memory before", "optimization_memory_before_bytes", "bytes"),
                latest("Memory after", "optimization_memory_after_bytes", "bytes"),
                latest("Cost before", "optimization_compute_cost_before"),
                latest("Cost after", "optimization_compute_cost_after"),
            ],
            sort="Runs",
            height=5,
        ),
        graph(
            "Reduction",
            "What the latest optimisation saved, on the average rank. Below 0, the graph grew.",
            "percentunit",
            {
                "{{name}} nodes": "avg by (name) ($optimization_node_reduction_ratio)",
                "{{name}} memory": "avg by (name) ($optimization_memory_reduction_ratio)",
                "{{name}} compute": "avg by (name) ($optimization_compute_reduction_ratio)",
            },
            signed=True,
        ),
        graph(
            "Optimiser runs",
            "Runs so far on each rank. A rising count means that graphs are being rebuilt.",
            "none",
            spread("$optimization_runs_total"),
        ),
        graph(
            "Optimiser time",
            "Time spent optimising so far on each rank.",
            "s",
            spread("$optimization_duration_seconds_sum"),
        ),
    ),
    Folded(
        "Graph freezing",
        listing(
            "Freezes",
            "On the median rank. The first four are totals; the rest are from the latest freeze.",
            {"name": "Graph"},
            [
                latest("Freezes", "freeze_runs_total"),
                latest("Constants folded", "freeze_constants_folded_total"),
                latest("Training ops removed", "freeze_training_ops_removed_total"),
                latest("Dead nodes removed", "freeze_dead_nodes_removed_total"),
                latest("Nodes before", "freeze_nodes_before"),
                latest("Nodes after", "freeze_nodes_after"),
                latest("Node reduction", "freeze_node_reduction_ratio", "percentunit"),
                latest("Estimated saving", "freeze_memory_savings_bytes", "bytes"),
            ],
            sort="Freezes",
            height=5,
        ),
    ),
)
