from collections.abc import Sequence

from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.stats import ProfilingStats

Memo = Sequence[float]  # the epoch times already counted


def fold(profiles: list[ProfilingStats], memo: Memo | None) -> tuple[Changes, Memo]:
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
