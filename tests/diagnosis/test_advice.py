"""Advice on made-up runs: above all, what must not earn any."""

import random

import pytest

from tests.cluster.machines import spread
from trainstat import catalog
from trainstat.model.snapshot import Updates
from trainstat.model.values import Histogram


def shares(run):
    return {each.kind: round(each.share, 2) for each in run.history.status().advice}


def pause(run, seconds, phase):
    """Rank 0 is in the phase, and the others wait."""
    for rank in run.ranks:
        rank.activity["phase"] = "communication" if rank is not run.ranks[0] else phase
    run.stall(seconds)
    for rank in run.ranks:
        rank.activity["phase"] = "other"


@pytest.mark.parametrize(
    ("phase", "times", "expected"),
    [
        ("checkpoint", 3, {"blocking_checkpoints": 0.1}),
        ("checkpoint", 1, {}),
        ("compile", 3, {"recompilation": 0.1}),
        ("compile", 1, {}),
        ("evaluation", 3, {}),
    ],
)
def test_only_what_is_repeated(clock, phase, times, expected):
    run = spread(clock)
    run.ranks[0].activity["recompiles"] = 3
    run.train(2)
    for _ in range(times):
        pause(run, 4, phase)
        run.train(36)
    assert shares(run) == expected


def test_compiling_several_functions_once_each_is_no_recompilation(run):
    for _ in range(3):
        pause(run, 4, "compile")
        run.train(10)
    assert shares(run) == {}


def test_a_stage_that_waits_for_data_has_no_more_work_for_that(run):
    run.ranks[0].work["data"] = 0.06
    for rank in run.ranks:
        rank.activity["pipelined"] = True
    run.train(200)
    assert shares(run) == {}


def test_a_hang_costs_no_share(run):
    for _ in range(2):
        pause(run, 2, "checkpoint")
        run.train(60)
    pause(run, 300, "checkpoint")
    assert shares(run) == {}


@pytest.mark.parametrize(
    ("workers", "slow", "expected"), [(0, 3, {"few_workers": 0.1}), (None, 3, {}), (0, 1, {})]
)
def test_workers_are_advised_for_a_dataloader_that_is_slow_on_most_ranks(
    run, workers, slow, expected
):
    for rank in run.ranks[slow:]:
        rank.work["data"] = 0.0
    for rank in run.ranks:
        rank.activity["workers"] = workers
    run.train(60)
    assert shares(run) == expected


def test_waits_that_have_nothing_to_do_with_sizes_are_not_uneven_batches(run):
    dice = random.Random(1)

    def jitter():
        for rank in run.ranks:
            sizes = tuple(dice.randint(10, 100) for _ in range(24))
            rank.activity["updates"] = Updates(2.4, sizes, tuple(dice.random() / 20 for _ in sizes))

    run.train(60, jitter)
    assert shares(run) == {}


def test_many_short_pauses_do_not_add_up_over_the_ranks(clock):
    run = spread(clock, each=8)

    def collect():
        for rank in run.ranks:
            rank.seconds["communication"] += 0.5
            pauses = Histogram((0, *[20 * int(clock.now)] * 10), 0.01 * clock.now)
            rank.values = {"python": {catalog.GC_PAUSE.name: pauses}}
            rank.activity["updates"] = Updates(2.4, (1,) * 24, (0.005,) * 24)

    run.train(60, collect)
    assert shares(run) == {}
