"""How each kind of recorded item folds into metrics."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from trainstat import stats
from trainstat.adapters import recorded, scalars, updates
from trainstat.model.values import Changes


class Adapter(Struct, frozen=True):
    # (items, memo) -> (changes, new memo). The memo starts as None. A fold may be run twice or
    # abandoned, so it must change neither argument.
    fold: Callable[[list[Any], Any], tuple[Changes, Any]]
    batch_size: int = 256


# Where two of these give one gauge under one name, the later one's value is shown.
ADAPTERS: dict[type | str, Adapter] = {
    "scalars": Adapter(scalars.fold),
    "update": Adapter(updates.fold),
    stats.MemoryPoolStats: Adapter(recorded.pool),
    stats.GcStats: Adapter(recorded.gc),
    stats.OptimizationStats: Adapter(recorded.optimization),
    stats.GraphFreezingStats: Adapter(recorded.freezing),
    stats.ProfilingStats: Adapter(recorded.profiling, batch_size=1),  # each may hold a long list
}
