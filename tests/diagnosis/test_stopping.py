"""Which hangs are grounds for `--stop-on`."""

import pytest

from tests.diagnosis.made_up import MadeUp
from trainstat.diagnosis.stopping import is_warranted
from trainstat.launch import whole_job


def stops(run):
    [attempt], _ = whole_job.judge(run.history.report(), [])
    return any(is_warranted(attempt.job, finding) for finding in attempt.whole.findings)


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
