"""How each kind of recorded item folds into metrics."""

from trainstat import stats
from trainstat.adapters import freezing, gc, optimization, pool, profiling, scalars, updates
from trainstat.adapters.adapter import Adapter

# Where two of these give one gauge under one name, the later one's value is shown.
ADAPTERS: dict[type | str, Adapter] = {
    "scalars": Adapter(scalars.fold),
    "update": Adapter(updates.fold),
    stats.MemoryPoolStats: Adapter(pool.fold),
    stats.GcStats: Adapter(gc.fold),
    stats.OptimizationStats: Adapter(optimization.fold),
    stats.GraphFreezingStats: Adapter(freezing.fold),
    stats.ProfilingStats: Adapter(profiling.fold, batch_size=1),  # each may hold a long list
}
