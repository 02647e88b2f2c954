"""Which hangs are grounds for `--stop-on`."""

import pytest

from tests.diagnosis.made_up import MadeUp
from trainstat.diagnosis.stopping import is_warranted
from trainstat.launch import whole_job
from trainstat.runtime import clock as real


def stops(run, resumed=0.0):
    [attempt], _ = whole_job.judge(run.history.report(), [])
    whole, job = attempt.whole, attempt.job
    return any(is_warranted(whole, job, finding, resumed) for finding in whole.findings)


@pytest.mark.parametrize(
    ("phases", "size", "in_loop", "after"),
    [
        ("backward communication communication", 3, True, 46),
        ("data communication", 16, True, 46),
        ("other communication", 2, False, 1200),  # between epochs
        ("upload communication", 2, True, 1200),
        ("communication communication", 2, True, 600),
        ("data data", 2, True, 600),
        ("data", 1, True, 600),
        ("backward", 16, True, 600),
        ("other", 1, True, None),  # perhaps a notebook
        ("other other", 16, True, None),  # perhaps polling for a rank elsewhere
        ("communication communication", 16, True, None),
        ("evaluation communication", 2, True, None),
        ("checkpoint communication", 2, True, None),
        ("compile communication", 2, True, None),
        ("other checkpoint communication", 3, True, None),
    ],
)
def test_a_hang(clock, phases, size, in_loop, after):
    run = MadeUp(clock, len(phases.split()), size)
    run.train(20)
    for rank, phase in zip(run.ranks, phases.split(), strict=True):
        rank.stands(phase)
        rank.in_loop = in_loop
    run.found = lambda: None  # it takes most of the time
    run.stall((after or 1500) - 2)
    assert not stops(run)
    run.stall(2)
    assert stops(run) == bool(after)


@pytest.mark.parametrize(("phase", "expected"), [("forward", True), ("checkpoint", False)])
def test_a_silent_rank_gets_as_long_as_its_alert_gives_it(run, phase, expected):
    run.ranks[0].stands(phase)
    run.train(2)
    run.ranks[0].is_silent = True
    run.train(170)
    assert not stops(run)
    run.train(10)
    assert stops(run) == expected


def hang(run, phase):
    for rank in run.ranks:
        rank.stands(phase if rank is run.ranks[1] else "communication")
        rank.in_loop = phase == "forward"


def test_a_suspension_is_no_part_of_a_hang(run):
    hang(run, "forward")
    run.stall(100)
    assert (stops(run), stops(run, resumed=real.wall() - 30)) == (True, False)


@pytest.mark.parametrize(("phase", "expected"), [("other", True), ("checkpoint", False)])
def test_a_rank_that_has_timed_out_leaves_nothing_to_wait_for(run, phase, expected):
    hang(run, phase)
    run.stall(30)
    for number in (0, 2):
        run.ranks[number].ends("exception", "RuntimeError")
    run.stall(4)
    assert stops(run) == expected


@pytest.mark.parametrize(("latest", "expected"), [(None, True), (0.5, False)])
def test_a_loss_must_still_be_bad(run, latest, expected):
    run.ranks[0].logs("loss", 1, latest)
    assert (run.train(10), stops(run)) == ({("nonfinite", "0", None)}, expected)
