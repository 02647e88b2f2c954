from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.stats import GcStats


def fold(cycles: list[GcStats], _: None) -> tuple[Changes, None]:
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
