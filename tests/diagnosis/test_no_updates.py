"""A loop that draws batches and never changes the weights."""

import pytest

from tests.diagnosis.made_up import HEALTHY, MadeUp

UPDATING = HEALTHY | {"optimizer": 0.01}
SKIPPING = {"data": 0.01, "forward": 0.09, "optimizer": 0}
ACCUMULATING = HEALTHY | {"optimizer": 0}


def work(run, seconds, phases, ranks=None):
    for rank in ranks or run.ranks:
        rank.work = phases
    return run.train(seconds)


@pytest.fixture
def run(clock):
    work(run := MadeUp(clock, 2), 10, UPDATING)
    return run


def test_a_run_that_skips_every_batch_is_found_loses_its_goodput_and_clears(run):
    assert work(run, 38, SKIPPING) == set()
    assert run.train(4) == {("no_updates", None, None)}
    assert run.message.startswith("Every rank has run 420 batches in the last 42 s with no update")
    assert run.shown.goodput == pytest.approx(9 / 52, abs=0.01)
    assert work(run, 2, UPDATING) == set()


def test_one_rank_that_skips_is_named(run):
    assert ("no_updates", "1", None) in work(run, 44, SKIPPING, run.ranks[1:])


def test_it_lasts_through_an_evaluation_beyond_the_history_and_to_the_end(clock):
    work(run := MadeUp(clock, 1), 4, UPDATING)
    work(run, 60, SKIPPING)
    since, (rank,) = run.findings[0].since, run.ranks
    rank.stands("evaluation")
    run.stall(60, lambda: setattr(rank, "progress", rank.heartbeat))
    run.train(1900)
    rank.ends("completed")
    assert run.stall(2) == {("no_updates", "0", None)}
    assert (run.findings[0].since, run.history.cleared()) == (since, [])


def test_steps_that_are_skipped_for_their_gradients(run):
    for rank in run.ranks:
        rank.logs("grad_norm", 5)
    assert work(run, 44, ACCUMULATING) == {("no_updates", None, None)}


@pytest.mark.parametrize(
    "phases",
    [ACCUMULATING, {"evaluation": 0.1, "optimizer": 0}, {"other": 0.1, "optimizer": 0}],
    ids=["accumulation or an adversarial evaluation", "evaluation", "a compiled step"],
)
def test_other_stretches_without_updates_are_no_finding(run, phases):
    work(run, 120, phases)
    assert run.ever == set()


def test_an_evaluation_loop_is_no_finding(run):
    for rank in run.ranks:
        rank.stands("evaluation")
    run.stall(120, lambda: [setattr(rank, "progress", rank.heartbeat) for rank in run.ranks])
    assert run.ever == set()


def test_rollouts_between_updates_are_no_finding(clock):
    run = MadeUp(clock, 1)
    for _ in range(3):
        work(run, 60, SKIPPING)
        work(run, 10, UPDATING)
    assert run.ever == set()


def test_a_few_slow_batches_that_are_skipped_are_no_finding(run):
    work(run, 60, SKIPPING | {"forward": 8})
    assert run.ever == set()
