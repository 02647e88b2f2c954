"""Three machines of two ranks, whose clocks are five minutes apart."""

import pytest
from msgspec.structs import replace

from tests.cluster.machines import hang, spread, told
from tests.diagnosis.made_up import MadeUp
from trainstat.cluster.merge import merge
from trainstat.launch import whole_job
from trainstat.node.history import History
from trainstat.runtime import clock as real


@pytest.fixture
def run(clock):
    (run := spread(clock)).train(40)
    return run


def test_a_healthy_job_is_one_run_with_all_of_its_throughput(run):
    [shown] = run.history.status().runs
    assert (run.ever, len(shown.ranks), shown.state) == (set(), 6, "running")
    assert shown.samples_per_second == pytest.approx(6 * 80, rel=0.02)
    [line] = shown.charts[0].lines
    assert (line.label, line.values[-1]) == ("all ranks", pytest.approx(6 * 80, rel=0.02))
    assert [machine.ranks for machine in shown.machines] == [("0", "1"), ("2", "3"), ("4", "5")]
    assert max(abs(rank.heartbeat - real.wall()) for rank in shown.ranks) < 1
    part = run.history.histories["node1"].status().runs[0]
    assert part.charts[0].lines[0].label == "reporting ranks"


def test_a_hung_rank_is_the_one_finding_and_its_machine_comes_first(run):
    hang(run, 3)
    run.stall(44)
    assert told(run) == [("hang", "3", ("3",), "node1", "backward")]
    assert real.wall() - run.findings[0].since == pytest.approx(44)
    assert (run.shown.machines[0].host, run.shown.machines[0].state) == ("node1", "hung")


def test_a_machine_whose_ranks_all_hang_is_one_finding(run):
    hang(run, 4, 5)
    run.stall(44)
    assert told(run) == [("hang", None, ("4", "5"), "node2", "backward")]
    assert run.message.startswith("Each of the 2 ranks on node2 has made no progress for 44 s")


def test_a_node_does_not_speak_for_every_rank(clock):
    (run := MadeUp(clock, 8, size=1024)).train(20)
    hang(run, *range(8))
    run.stall(44)
    assert run.message.startswith("Each of the 8 ranks on host has made no progress")
    assert {rank.state for rank in run.shown.ranks} == {"hung"}


def test_a_slow_machine_is_one_finding(run):
    for rank in run.ranks[:2]:
        rank.work["backward"] = 0.1
    run.train(44)
    assert (told(run), len(run.ever)) == ([("straggler", None, ("0", "1"), "node0", "backward")], 1)
    assert [rank.causes for rank in run.shown.ranks[:3]] == [("straggler",)] * 2 + [()]


def test_the_first_failure_is_found_whatever_the_clocks_say(run):
    run.ranks[1].ends("signal", "SIGSEGV")
    run.ranks[0].ends("stopped", "SIGTERM", after=0.1)
    run.stall(4)
    run.ranks[4].ends("exception", "RuntimeError", by_peer=True)
    run.ranks[5].ends("exception", "ValueError")
    for rank in run.ranks[2:4]:
        rank.ends("stopped", "SIGTERM")
    run.stall(120)
    assert told(run) == [("crash", "1", ("1",), "node0", None)]
    assert (run.shown.state, run.shown.end.text) == ("died", "rank 1 was killed by SIGSEGV")


def test_a_long_evaluation_and_a_cancellation_are_no_finding(run):
    hang(run, 0, phase="evaluation")
    run.stall(300, lambda: setattr(run.ranks[0], "progress", real.wall()))
    for rank in run.ranks:
        rank.ends("stopped", "SIGTERM")
    run.stall(30)
    assert (run.ever, run.shown.state) == (set(), "stopped")


def test_a_hung_job_that_is_cancelled_keeps_its_finding(run):
    hang(run, 2)
    run.stall(60)
    for rank in run.ranks:
        rank.ends("stopped", "SIGTERM")
    run.stall(600)
    assert told(run) == [("hang", "2", ("2",), "node1", "backward")]
    assert run.message.startswith("Rank 2 made no progress for 60 s")


def test_the_ranks_of_a_source_without_an_answer_are_neither_healthy_nor_hung(run):
    run.history.down.add("node1")
    assert run.train(60) == set()
    assert [source.problem for source in run.history.status().sources] == [None, "down", None]
    assert [rank.rank for rank in run.shown.ranks] == ["0", "1", "4", "5"]
    hang(run, 3)
    run.stall(44)
    assert told(run) == [("hang", None, (), None, None)]
    assert "among the other 2" in run.message


def test_the_ranks_of_an_old_report_are_unknown(run):
    old = replace(run.history.answers()[1], problem="old")
    run.train(100)
    first, _, last = run.history.answers()
    status = merge([first, old, last], real.wall())
    [shown] = status.runs
    assert [rank.state for rank in shown.ranks[1:5]] == ["running", "unknown", "unknown", "running"]
    assert (status.findings, shown.ranks[2].samples_per_second) == ((), None)
    assert shown.samples_per_second == pytest.approx(4 * 80, rel=0.02)
    assert merge([old], real.wall()).runs[0].state == "unknown"


def test_a_machine_that_answers_twice_counts_once(run):
    answers = run.history.answers()
    [shown] = merge([*answers, replace(answers[0], source="alias")], real.wall()).runs
    assert len(shown.ranks) == 6


def test_attempts_stay_apart(run, clock):
    for rank in run.ranks:
        rank.ends("exception", "ValueError", after=int(rank.identity.rank))
    run.stall(40)
    again = spread(clock)
    again.history = run.history
    again.train(20)
    status = again.history.status()
    assert [(each.state, len(each.ranks)) for each in status.runs] == [("running", 6), ("died", 6)]
    assert status.findings == ()


def test_a_replacement_machine_belongs_to_the_next_attempt(run, clock):
    run.history.down.add("node2")
    for rank in run.ranks[:4]:
        rank.ends("exception", "RuntimeError", by_peer=True)
    run.stall(4)
    run.history.ahead["spare"], run.history.histories["spare"] = 0, History(messages=True)
    again = spread(clock)
    again.history = run.history
    for rank in again.ranks[4:]:
        rank.identity, rank.started = replace(rank.identity, host="spare"), rank.started - 0.3
    again.train(20)
    runs = again.history.status().runs
    assert [(each.state, len(each.ranks)) for each in runs] == [("running", 6), ("died", 4)]


def test_a_crash_on_a_machine_that_answers_late_is_no_cancellation(run):
    for rank in run.ranks:
        rank.ends("stopped", "SIGTERM", after=0.2)
    run.ranks[0].ends("signal", "SIGSEGV")
    run.stall(4)
    late, *others = run.history.answers()
    status = merge([replace(late, made=late.made + 3), *others], real.wall())
    assert [(finding.cause, finding.rank) for finding in status.findings] == [("crash", "0")]


def test_a_summary_takes_its_own_attempt(run, clock):
    for rank in run.ranks:
        rank.ends("exception", "ValueError")
    run.stall(40)
    again = spread(clock)
    again.history = run.history
    again.train(20)
    found = again.history.status().runs
    others = [answer for answer in run.history.answers() if answer.source != "node1"]
    attempts, _ = whole_job.judge(run.history.report("node1"), others)
    assert [attempt.whole.ranks for attempt in attempts] == [each.ranks for each in found[::-1]]
