"""The printed summary of made-up runs."""

from tests.diagnosis.made_up import MadeUp
from trainstat.launch.summary_text import render
from trainstat.model.summary import Summary
from trainstat.node.history import History


def printed(history):
    runs = tuple(sorted(history.status().runs, key=lambda run: run.started))
    return render(Summary(1, "0", 0, 0.0, 0.0, (), tuple(history.cleared()), runs)).splitlines()


def trial(clock, history, name, how=("completed",), hangs=False):
    (run := MadeUp(clock, 1, name=name, history=history)).train(4)
    run.stall(42 * hangs)
    run.train(2)
    run.ranks[0].ends(*how)
    for _ in range(9):
        run.tick()


def test_each_figure_says_of_what_time_it_is(clock):
    trial(clock, history := History(messages=True), "job")
    assert printed(history)[2:4] == [
        "  Throughput  80 samples/s, 10 steps/s (first step to last)",
        "  Time        backward 60%, forward 30%, data 10% (of the whole run)",
    ]


def test_an_early_run_is_kept_and_is_shown_if_it_failed(clock):
    trial(clock, history := History(messages=True, whole=True), "t0", ("exit_status", "3"))
    for number in range(1, 25):
        trial(clock, history, f"t{number}")
    assert len(history.status().runs) == 25
    lines = printed(history)
    assert lines[:2] == [
        "trainstat: earlier runs with no findings, not shown: 19",
        "trainstat: t0 (1 rank, 6.0 s) failed: exited with status 3",
    ]
    assert lines[2].startswith("  Finding     Rank 0 exited with status 3.")
    assert lines[3].startswith("trainstat: t20 ")


def test_a_cleared_finding_stands_under_its_own_run_and_attempt(clock):
    history = History(messages=True, whole=True)
    for name, hangs in (("a", False), ("a", True), ("a", False), ("b", False)):
        trial(clock, history, name, hangs=hangs)
    blocks = "\n".join(printed(history)).split("trainstat: ")[1:]
    assert ["Cleared" in block for block in blocks] == [False, True, False, False]
