from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.stats import MemoryPoolStats

# The previous totals, and whether this pool has ever reported memory: Rust's never does.
Memo = tuple[MemoryPoolStats, bool]

_CLEARED = MemoryPoolStats()


def fold(totals: list[MemoryPoolStats], memo: Memo | None) -> tuple[Changes, Memo]:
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
