"""A run's throughput. Each made-up rank makes 10 steps of 8 samples a second."""

import pytest

import trainstat
from tests.diagnosis.made_up import MadeUp
from trainstat import catalog
from trainstat.diagnosis.trail import Trail
from trainstat.node.history import History
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import clock as time
from trainstat.store.store import DEFAULT


def near(value):
    return pytest.approx(value, rel=0.02)


def pause(run, seconds, *phases):
    for rank, phase in zip(run.ranks, phases, strict=True):
        rank.stands(phase)
    run.stall(seconds)


def finish(run):
    for rank in run.ranks:
        rank.ends("completed")
    run.tick()
    return run.shown


def test_samples_and_tokens_are_over_the_same_time_evaluations_included(clock):
    (rank,) = (run := MadeUp(clock, 1)).ranks
    rank.tokens = 32
    for _ in range(4):
        pause(run, 10, "evaluation")
        run.train(20)
    live = run.shown
    assert (live.steps_per_second, live.samples_per_second) == (near(20 / 3), near(160 / 3))
    assert live.tokens_per_second == pytest.approx(32 * live.samples_per_second)
    pause(run, 30, "checkpoint")  # after the last step, as the first pause was before the first
    ended = finish(run)
    assert ended.samples_per_second == near(80 * 80 / 110)
    assert ended.tokens_per_second == pytest.approx(32 * ended.samples_per_second)


def test_a_wait_for_anothers_checkpoint_costs_both_ranks_alike(clock):
    (run := MadeUp(clock, 2)).train(10)
    pause(run, 20, "checkpoint", "communication")
    run.ranks[1].step_seconds += 20
    run.train(10)
    assert finish(run).samples_per_second == near(80)


def test_a_rank_that_has_joined_adds_only_what_it_did(clock):
    (run := MadeUp(clock, 2)).train(10)
    run.ranks[0].runs_out()
    run.train(90)
    assert run.shown.samples_per_second == near(80)
    assert finish(run).samples_per_second == near(88)


@pytest.mark.parametrize("how", [("exception", "RuntimeError"), ("stopped", "SIGTERM")])
def test_a_step_that_hung_is_left_out_however_it_ended(clock, how):
    (rank,) = (run := MadeUp(clock, 1)).ranks
    run.train(10)
    pause(run, 40, "forward")
    assert run.shown.samples_per_second == 0
    if how[0] == "exception":  # which ends the open step
        rank.steps, rank.step_seconds = rank.steps + 1, rank.step_seconds + 40
        rank.last_step, rank.in_loop = time.wall(), False
        run.stall(4)
    rank.ends(*how)
    run.tick()
    assert run.shown.samples_per_second == pytest.approx(80)
    assert run.shown.ranks[0].step_seconds == pytest.approx(0.1)


def test_the_rate_does_not_swing_between_slow_steps(clock):
    (rank,) = (run := MadeUp(clock, 1)).ranks
    rank.began, rates = time.wall(), []
    for _ in range(6):
        run.stall(18, lambda: rates.append(run.shown.samples_per_second if rank.steps else 0.4))
        rank.steps, rank.step_seconds = rank.steps + 1, rank.step_seconds + 20
        rank.last_step = rank.progress = time.wall() + 2
        run.tick()
    assert rates == pytest.approx([0.4] * 54)


def test_a_server_that_starts_late_waits_for_a_rate_and_knows_the_whole_runs(clock):
    (run := MadeUp(clock, 1)).train(40)
    pause(run, 36, "evaluation")
    run.history = History(messages=True)
    run.train(2)
    assert run.shown.samples_per_second is None
    run.train(2)
    assert run.shown.samples_per_second == near(80)
    assert finish(run).samples_per_second == near(44)


@pytest.mark.parametrize("tracked", [True, False])
def test_real_loops_of_a_few_steps_are_exact(clock, tracked):
    reporter = Reporter(DEFAULT, "job", "0")
    trail = None
    for _ in trainstat.track(range(4), samples=8) if tracked else range(4):
        clock.now += 2
        if not tracked:
            trainstat.step(8)
        trail = trail or Trail(reporter.snapshot())
        trail.add(reporter.snapshot())
    trail.add(reporter.snapshot())
    assert trail.paces["default"].rates() == pytest.approx({"steps": 0.5, "samples": 4})


def test_a_profiler_that_counts_no_steps_is_taken_at_its_word(clock):
    run = MadeUp(clock, 1)
    run.ranks[0].values["train"] = {catalog.BATCH_RATE.name: 2.0, catalog.SAMPLE_RATE.name: 64.0}
    run.tick()
    assert (run.shown.steps_per_second, run.shown.samples_per_second) == (2, 64)


def test_compiling_before_the_first_step_counts_once_as_start_up(clock):
    run = MadeUp(clock, 1)
    pause(run, 10, "startup")
    pause(run, 30, "compile")
    run.train(20)
    ended = finish(run)
    assert (ended.spent.startup, ended.goodput) == (near(40), near(ended.spent.useful / 60))
