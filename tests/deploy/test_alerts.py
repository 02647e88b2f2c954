"""Alerts about memory and speed, and all alerts on ranks that state no phases and no reason for
ending, as those of trainstat 0.1 and Rust programs. Times are in minutes.
"""

import random

import pytest

from tests.deploy.history import BOTH, at, during, steps

GONE = 61  # a gap that lasts to here lasts to the end


@pytest.fixture
def history(history):
    """The heartbeat is what shows two routes to be one rank, and most cases here have none."""
    history.setups = [setup for setup in history.setups if setup[0] != BOTH]
    return history


def scatter(low, high):
    return lambda t: random.Random(t).uniform(low, high)


def test_a_healthy_run_raises_nothing_from_start_to_finish(history):
    ended = {"gaps": [(20, 21), (51, GONE)]}
    evaluating = lambda t: int(t % 10 >= 8)  # noqa: E731
    for rank in range(2):
        history.rank(steps("running", (50, "finished")), rank=rank, **ended)
        history.loop(lambda t: 0 if evaluating(t) else 10, rank=rank, **ended)
        history.loop(lambda t: 30 * evaluating(t), evaluating, name="eval", rank=rank, **ended)
        history.pool(1000, steps(0.9, (2, 0.02)), rank=rank, **ended)
        history.gauge("gc_retained_tensors", scatter(0, 20), name="default", rank=rank, **ended)
        history.counter("exporter_errors_total", 0, kind="otlp", rank=rank, **ended)
    history.quiet()


class TestPoolHitRatioLow:
    alert = "TrainstatPoolHitRatioLow"

    def test_fires_for_a_lasting_low_ratio(self, history):
        history.pool(1000, during(10, 45, 0.6, 0.02))
        history.fires(self.alert, (25, 29.5, 45, 50), name="host")

    def test_ignores_a_cold_start_a_short_spell_and_a_trickle(self, history):
        history.pool(1000, steps(1, (8, 0.1)), name="cold")
        history.pool(1000, during(20, 30, 0.9, 0.02), name="spell")
        history.pool(1, 1, name="trickle")
        history.pool(0, 0, name="idle")
        history.quiet(self.alert)


class TestRetainedTensorsGrowing:
    alert = "TrainstatRetainedTensorsGrowing"

    @pytest.mark.parametrize(
        "retained", [lambda t: t, lambda t: 50_000 + 20 * t + 100 * (t % 2)], ids=["slow", "jagged"]
    )
    def test_fires_for_a_leak(self, history, retained):
        history.gauge("gc_retained_tensors", retained, name="default")
        history.fires(self.alert, (39, 45), rank=0)

    def test_ignores_a_level_a_step_warm_up_a_sawtooth_and_noise(self, history):
        shapes = [500, steps(0, (25, 500)), lambda t: 50 * min(t, 15), lambda t: 50 * (t % 15)]
        for name, shape in enumerate([*shapes, scatter(0, 5000)]):
            history.gauge("gc_retained_tensors", shape, name=name)
        history.quiet(self.alert)


class TestAllocatorRetries:
    alert, metric = "TrainstatAllocatorRetries", "pool_allocation_retries_total"

    def test_fires_for_retries_that_go_on(self, history):
        history.counter(self.metric, during(20, 45, 1 / 60, 0), name="cuda:0")
        history.fires(self.alert, (30, 32, 45, 51), name="cuda:0")

    def test_ignores_a_burst_and_rare_ones(self, history):
        history.counter(self.metric, during(20, 22, 5, 0), name="burst")
        history.counter(self.metric, 1 / 600, name="rare")
        history.quiet(self.alert)


class TestOutOfMemory:
    alert, metric = "TrainstatOutOfMemory", "pool_out_of_memory_errors_total"

    @pytest.mark.parametrize(
        ("errors", "gaps"),
        [(steps(0, (20, 1)), []), (steps(0, (20, 1)), [(21, GONE)]), (1, [(0, 20), (21, GONE)])],
        ids=["caught", "fatal", "fatal before the first scrape"],
    )
    def test_fires_for_ten_minutes(self, history, errors, gaps):
        history.gauge(self.metric, errors, name="cuda:0", gaps=gaps)
        history.gauge(self.metric, 0, name="cuda:0", rank=1)
        history.fires(self.alert, (19.75, 20, 28.5, 31), rank=0, name="cuda:0")

    def test_does_not_repeat_an_old_error_after_a_gap(self, history):
        history.gauge(self.metric, steps(0, (5, 1)), name="cuda:0", gaps=[(20, 40)])
        history.fires(self.alert, (4.75, 5, 13.5, 16))


class TestTensorCycles:
    alert = "TrainstatTensorCycles"

    def frees(self, history, rate, rank, python=True):
        history.counter("gc_freed_bytes_total", rate, rank=rank, name="python")
        if python:
            history.counter("gc_pause_seconds_count", 1, rank=rank, name="python")

    def test_names_the_rank(self, history):
        self.frees(history, 0, rank=0)
        self.frees(history, during(20, 45, 50e6, 0), rank=1)
        history.fires(self.alert, (30, 31, 45, 51), rank=1)

    def test_ignores_small_cycles_one_clean_up_and_other_collectors(self, history):
        self.frees(history, 1e4, rank=0)
        self.frees(history, during(20, 20.25, 1e10, 0), rank=1)
        self.frees(history, 50e6, rank=2, python=False)
        history.quiet(self.alert)


class TestGcPausesLong:
    alert = "TrainstatGcPausesLong"

    def pauses(self, history, share, rank):
        history.counter("gc_pause_seconds_sum", share, whole=False, rank=rank, name="python")

    def test_names_the_rank(self, history):
        self.pauses(history, 0.002, rank=0)
        self.pauses(history, during(20, 45, 0.1, 0.002), rank=1)
        history.fires(self.alert, (30, 33, 45, 50), rank=1)

    def test_ignores_start_up_and_one_long_pause(self, history):
        self.pauses(history, steps(0.3, (4, 0.01)), rank=0)
        self.pauses(history, during(20, 20.5, 1, 0), rank=1)
        history.quiet(self.alert)


class TestTrainingStalled:
    alert = "TrainstatTrainingStalled"

    def test_fires_for_a_hang_despite_missed_scrapes(self, history):
        missed = {"gaps": [(25, 26), (35, 36)]}
        history.rank(**missed)
        history.loop(during(20, 45, 0, 10), **missed)
        history.loop(during(5, 8, 30, 0), active=during(5, 8, 1, 0), name="eval", **missed)
        history.fires(self.alert, (29, 32.5, 44, 47.5), rank=0, severity="critical")

    def test_fires_for_a_hang_in_the_first_step(self, history):
        history.rank()
        history.loop(0)
        history.fires(self.alert, (9, 12))

    @pytest.mark.parametrize("state", ["finished", "died"])
    def test_ignores_an_ended_rank(self, history, state):
        history.rank(steps("running", (20, state)))
        history.loop(steps(10, (20, 0)))
        history.quiet(self.alert)

    def test_leaves_a_silent_rank_to_its_own_alert(self, history):
        history.rank(heartbeat=lambda t: 60 * min(t, 22))
        history.loop(steps(10, (20, 0)))
        history.quiet(self.alert)

    @pytest.mark.parametrize("active", [during(10, 30, 1, 0), 1], ids=["track", "step"])
    def test_ignores_an_evaluation_long_or_finished(self, history, active):
        history.rank()
        history.loop(during(10, 30, 0, 10))
        history.loop(during(10, 30, 30, 0), active, name="eval")
        history.quiet(self.alert)

    def test_ignores_a_checkpoint_slow_steps_time_between_loops_and_a_wrong_clock(self, history):
        for rank in range(3):
            history.rank(rank=rank)
        history.loop(during(20, 28, 0, 10), rank=0)
        history.loop(lambda t: t % 8 == 0, rank=1)
        history.loop(during(10, 42, 0, 10), active=during(10, 40, 0, 1), rank=2)
        history.rank(heartbeat=lambda t: 60 * t - 3600, rank=3)
        history.gauge("training_active", 1, rank=3, name="train")
        metric = "training_last_step_timestamp_seconds"
        history.gauge(metric, lambda t: 60 * t - 3600, rank=3, name="train")
        history.quiet(self.alert)


class TestThroughputDrop:
    alert = "TrainstatThroughputDrop"

    @pytest.mark.parametrize("samples", [32, None])
    def test_fires_once_for_the_run(self, history, samples):
        for rank in range(3):
            history.rank(rank=rank)
            history.loop(during(30, 50, 5, 10), rank=rank, samples=samples)
        history.fires(self.alert, (35, 41, 50, 56), run="r", name="train")

    def test_fires_for_profiling_stats_alone(self, history):
        history.rank()
        history.gauge("training_samples_per_second", steps(300, (40, 100)), name="default")
        history.fires(self.alert, (45, 51))

    def test_ignores_noise_a_dip_a_pause_and_a_lost_node(self, history):
        speed = steps(scatter(7, 13), (15, 2), (18, 10), (25, 0), (40, 10))
        for rank, gaps in enumerate([[], [(42, GONE)], [(42, GONE)]]):
            history.rank(rank=rank, gaps=gaps)
            history.loop(speed, rank=rank, gaps=gaps)
        history.quiet(self.alert)

    def test_ignores_a_loop_that_waits_for_an_evaluation(self, history):
        history.rank()
        history.loop(during(30, 50, 0, 10), samples=None)
        history.gauge("training_samples_per_second", during(30, 50, 1, 300), name="train")
        history.loop(during(30, 50, 30, 0), name="eval")
        history.quiet(self.alert)

    def test_ignores_the_last_values_of_a_finished_run(self, history):
        history.rank(steps("running", (30, "finished")))
        history.loop(steps(10, (30, 1)))
        history.quiet(self.alert)


def stepping(history, pace, **labels):
    history.counter("training_step_duration_seconds_count", pace, **labels)
    history.counter("training_step_duration_seconds_sum", 1, **labels)


class TestDataWaitStraggler:
    alert = "TrainstatDataWaitStraggler"

    def wait(self, history, shares, run="r", state="running"):
        for rank, share in enumerate(shares):
            history.rank(state if rank else "running", run=run, rank=rank)
            metric = "training_data_wait_seconds_total"
            history.counter(metric, share, whole=False, run=run, rank=rank, name="train")
            stepping(history, 1, run=run, rank=rank, name="train")

    @pytest.mark.parametrize("peers", [1, 7])
    def test_names_the_slow_rank(self, history, peers):
        self.wait(history, [0.02] * peers + [during(20, 45, 0.5, 0.02)])
        history.fires(self.alert, (20.4, 25, 45, 50), rank=peers, name="train")

    def test_ignores_shared_small_and_brief_waits_and_other_runs(self, history):
        self.wait(history, [0.5, 0.6, 0.7], run="shared")
        self.wait(history, [0.001, 0.001, 0.05], run="small")
        self.wait(history, [0.02, 0.02, during(20, 20.5, 1, 0.02)], run="brief")
        self.wait(history, [0.8], run="alone")
        self.wait(history, [0.5, 0, 0], run="last", state="finished")
        history.quiet(self.alert)


class TestComputeStraggler:
    alert = "TrainstatComputeStraggler"

    def forward(self, history, seconds, run="r"):
        def pace(t):
            return 1 / (0.2 + max(at(mean, t) for mean in seconds))

        metric = "training_forward_duration_seconds"
        for rank, mean in enumerate(seconds):
            labels = {"run": run, "rank": rank, "name": "train"}
            history.rank(run=run, rank=rank)
            stepping(history, pace, **labels)
            history.counter(f"{metric}_count", pace, **labels)
            share = lambda t, mean=mean: at(mean, t) * pace(t)  # noqa: E731
            history.counter(f"{metric}_sum", share, whole=False, **labels)

    @pytest.mark.parametrize("peers", [1, 7])
    def test_names_the_slow_rank(self, history, peers):
        self.forward(history, [0.1] * peers + [during(20, 35, 0.2, 0.1)])
        history.fires(self.alert, (20.4, 23, 35, 40), rank=peers, name="train")

    def test_ignores_shared_small_and_brief_slowness_and_other_runs(self, history):
        self.forward(history, [steps(0.1, (20, 0.3))] * 2, run="shared")
        self.forward(history, [0.1, 0.1, 0.12], run="small")
        self.forward(history, [0.0005, 0.002], run="tiny")
        self.forward(history, [0.1, during(20, 20.5, 0.9, 0.1)], run="brief")
        self.forward(history, [0.9], run="alone")
        self.forward(history, [0.1, 0.4, 0.1], run="pipeline")
        history.quiet(self.alert)


class TestRankHung:
    alert = "TrainstatRankHung"

    def ranks(self, history, sequences, run="r", active=1, state="running", **options):
        for rank, sequence in enumerate(sequences):
            labels = {"run": run, "rank": rank, **options}
            history.rank(state if rank else "running", **labels)
            is_moving = lambda t, x=sequence: at(x, t) != at(x, t - 1 / 12)  # noqa: E731
            history.loop(10 if run == "pipeline" else is_moving, active, **labels)
            history.gauge("training_collective_sequence", sequence, name="default", **labels)

    def stuck(self, at, until=45):
        return during(20, until, at, lambda t: 600 * t)

    def test_names_the_rank_that_is_behind_despite_missed_scrapes(self, history):
        waiting, hung = self.stuck(12_001), self.stuck(12_000)
        self.ranks(history, [waiting, hung, waiting], gaps=[(25, 26)])
        history.fires(self.alert, (28.5, 31.5, 44, 47.5), rank=1, severity="critical")

    def test_ignores_a_lag_a_checkpoint_a_shared_stall_set_up_and_an_ended_rank(self, history):
        self.ranks(history, [lambda t: 600 * t, lambda t: 600 * t + 9, 3], run="moving")
        self.ranks(history, [self.stuck(12_000, 27), self.stuck(12_001, 27)], run="checkpoint")
        self.ranks(history, [self.stuck(12_000)] * 2, run="shared")
        self.ranks(history, [1, 2], run="set-up", active=0)
        self.ranks(history, [21, 41, 21], run="pipeline")
        self.ranks(history, [2, 1], run="ended", state="finished")
        history.quiet(self.alert)


class TestRankDied:
    alert = "TrainstatRankDied"

    def test_outlasts_the_dead_ranks_series(self, history):
        history.rank(rank=0)
        history.rank(steps("running", (20, "died")), rank=1, gaps=[(21, GONE)])
        history.fires(self.alert, (20.4, 21, 29.5, 31), rank=1, severity="critical")

    def test_fires_though_the_rank_is_restarted_at_once(self, history):
        history.rank(during(20, 20.25, "died", "running"))
        history.fires(self.alert, (20.4, 21, 29, 31))

    def test_ignores_a_finished_rank(self, history):
        history.rank(steps("running", (20, "finished")), gaps=[(21, GONE)])
        history.quiet(self.alert)


class TestRankSilent:
    alert = "TrainstatRankSilent"

    def test_fires_for_a_frozen_rank(self, history):
        history.rank(rank=0)
        history.rank(heartbeat=lambda t: 60 * (20 if 20 < t < 55 else t), rank=1)
        history.fires(self.alert, (22, 23.5, 54, 57), rank=1, severity="critical")

    def test_fires_for_a_rank_that_vanished_while_another_lives(self, history):
        history.rank(rank=0)
        history.rank(rank=1, gaps=[(20, GONE)])
        history.fires(self.alert, (21.5, 23.5, 48, 52), rank=1)

    def test_ignores_ended_ranks_missed_scrapes_a_wrong_clock_and_a_move(self, history):
        for rank, state in enumerate(["finished", "died"]):
            history.rank(steps("running", (20, state)), rank=rank, gaps=[(21, GONE)])
        history.rank(rank=2, gaps=[(20, 21.5)])
        history.rank(rank=3, heartbeat=lambda t: 60 * t - 3600)
        history.rank(rank=4, instance="old", gaps=[(20, GONE)], only="scraped")
        history.rank(rank=4, instance="new", gaps=[(0, 21.5)], only="scraped")
        history.quiet(self.alert)


class TestExporterErrors:
    alert = "TrainstatExporterErrors"

    @pytest.mark.parametrize("who", [{}, {"run": None, "rank": None}], ids=["rank", "server"])
    def test_fires_for_one_error(self, history, who):
        history.gauge("exporter_errors_total", steps(0, (20, 1)), kind="watch", **who)
        history.gauge("exporter_errors_total", 0, kind="otlp", **who)
        history.fires(self.alert, (19.75, 20, 28.5, 31), kind="watch", run=who.get("run", "r"))

    def test_fires_for_an_error_before_the_first_scrape_and_then_forgets_it(self, history):
        history.gauge("exporter_errors_total", 1, kind="serve", gaps=[(0, 5), (30, 32)])
        history.fires(self.alert, (4.75, 5, 14, 16), kind="serve")

    def test_ignores_a_count_of_zero(self, history):
        history.gauge("exporter_errors_total", 0, kind="otlp")
        history.quiet(self.alert)
