import math

import pytest

from tests.support.examples import GC, OPTIMIZATION, POOL, changed
from tests.support.scrape import collect
from trainstat import GcStats, MemoryPoolStats, ProfilingStats, catalog, record, track
from trainstat.store.store import DEFAULT


def after(*recorded):
    for stats in recorded:
        record(stats)
    return collect()


def pool(hits, misses, returned=0, memory=0):
    return MemoryPoolStats(
        pool_hits=hits, pool_misses=misses, buffers_returned=returned, total_pooled_memory=memory
    )


def test_a_snapshot_counts_once_and_an_event_every_time():
    scrape = after(POOL, POOL, GC, GC)
    assert scrape.value("pool_hits_total") == 90
    assert scrape.value("gc_cycles_total") == 2
    assert scrape.value("gc_freed_bytes_total") == 2 * GC.freed_bytes


@pytest.mark.parametrize("cleared", [(1, 30, 30), (30, 1, 30), (30, 30, 1)])
def test_any_falling_pool_counter_resets_all_three(cleared):
    scrape = after(pool(20, 20, 20), pool(*cleared))
    totals = [scrape.value(f"pool_{name}_total") for name in ("hits", "misses", "buffers_returned")]
    assert totals == [20 + count for count in cleared]
    assert scrape.value("pool_resets_total") == 1
    assert scrape.value("pool_hit_ratio") == cleared[0] / sum(cleared[:2])


def test_an_unused_pool_has_counters_at_zero_and_no_ratio():
    scrape = after(pool(0, 0))
    assert scrape.value("pool_misses_total") == 0
    assert scrape.value("pool_hit_ratio") is None


def test_pool_memory_is_absent_until_it_is_first_above_zero():
    assert after(pool(1, 1)).value("pool_memory_bytes") is None
    assert after(pool(2, 1, memory=64), pool(3, 1)).value("pool_memory_bytes") == 0


def test_gc_gauges_describe_the_latest_cycle_that_took_a_census():
    assert after(GC).value("gc_retained_tensors") == 1
    assert (
        after(GcStats(total_tensors=2, reachable=2, collected=1)).value("gc_retained_tensors") == 0
    )
    scrape = after(GcStats(collected=4))
    assert scrape.value("gc_collected_tensors_total") == 70
    assert scrape.value("gc_tensors") is scrape.value("gc_collection_ratio") is None


def test_reductions_are_unclamped_fractions_and_absent_when_undefined():
    assert after(changed(OPTIMIZATION, nodes_after=25)).value(
        "optimization_node_reduction_ratio"
    ) == pytest.approx(-1.5)
    scrape = after(changed(OPTIMIZATION, nodes_before=0, compute_cost_after=math.nan))
    for metric in ("node_reduction_ratio", "compute_reduction_ratio", "compute_cost_after"):
        assert scrape.value(f"optimization_{metric}") is None
    assert scrape.value("optimization_compute_cost_before") == 10


def test_zero_in_profiling_stats_is_not_measured():
    scrape = after(ProfilingStats(samples_per_sec=5), ProfilingStats(peak_memory_mb=1.5))
    shown = {sample.name: sample.value for sample in scrape.samples if "training" in sample.name}
    assert shown == {"trainstat_training_peak_memory_bytes": 1.5 * 1048576}


@pytest.mark.parametrize(
    ("lists", "count", "total"),
    [
        ([[1], [1], [1, 2], [1, 2, 4]], 3, 7),
        ([[1, 2], [], [1, 2, 4]], 3, 7),  # an empty list says nothing
        ([[1, 2], [4]], 3, 7),  # a new profiler
        ([[1, 2], [4, 8]], 4, 15),
        ([[1, float("nan")], [1, float("nan"), 2]], 2, 3),
        ([[0, -1, math.inf, 2]], 1, 2),
        ([[1.5e308, 1.5e308]], 1, 1.5e308),  # the sum stays finite
    ],
)
def test_each_epoch_counts_once(lists, count, total):
    scrape = after(*(ProfilingStats(epoch_times=times) for times in lists))
    assert scrape.value("training_epoch_duration_seconds_count") == count
    assert scrape.value("training_epoch_duration_seconds_sum") == total


def test_a_loop_and_profiling_stats_can_share_a_name(clock):
    for _ in track([1, 2], samples=8):
        clock.now += 1
    scrape = after(ProfilingStats(epoch_times=[2.0], samples_per_sec=7.5))
    assert scrape.value("training_epoch_duration_seconds_count") == 1
    assert scrape.value("training_samples_per_second") == 7.5
    assert scrape.value("training_batches_per_second") == 1


def test_other_totals_from_two_sources_add_up():
    DEFAULT.update("default", {catalog.OPT_RUNS: 1, catalog.OPT_DURATION: [0.5]})
    scrape = after(OPTIMIZATION)
    assert scrape.value("optimization_runs_total") == 2
    assert scrape.value("optimization_duration_seconds_sum") == 0.5015
