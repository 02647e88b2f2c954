"""Hangs, silence and crashes."""

import pytest
from msgspec.structs import replace

from tests.diagnosis.made_up import MadeUp, stack
from trainstat.model.stack import Frame, Stack
from trainstat.runtime import clock as time


def wait_for_last(run, phase="backward", **activity):
    for rank in run.ranks:
        rank.stands("communication", line=10)
    run.ranks[-1].stands(phase, **activity)


def test_a_hang_names_the_rank_that_does_not_wait_and_clears(run):
    wait_for_last(run)
    onset = time.wall()
    assert run.stall(38) == set()
    assert run.stall(4) == {("hang", "2", "backward")}
    assert run.message.startswith(
        "Rank 2 has made no progress for 42 s, in backward, at model.py:88. "
        "Ranks 0 and 1 wait for it."
    )
    assert run.findings[0].since == onset
    assert run.train(2) == set()


def test_on_a_gpu_the_waiting_ranks_stand_in_any_phase(run):
    for rank in run.ranks[1:]:
        rank.pending = 2
    run.ranks[0].stands("data")
    assert run.stall(44) == {("hang", "0", "data")}


def test_a_hang_before_the_first_step(clock):
    wait_for_last(run := MadeUp(clock), "startup")
    assert run.stall(44) == {("hang", "2", "startup")}


def test_a_rank_that_never_joins(clock):
    run = MadeUp(clock, 2, size=3)
    for rank in run.ranks:
        rank.stands("communication", node_ranks=3)
    assert run.stall(44) == {("hang", "2", "startup")}


def test_when_all_of_a_node_wait_the_culprit_is_elsewhere(clock):
    run = MadeUp(clock, 2, size=4)
    for rank in run.ranks:
        rank.stands("communication", node_ranks=2)
    assert run.stall(44) == {("hang", None, None)}
    assert "on another node" in run.message


@pytest.mark.parametrize(("line", "culprit"), [(10, None), (11, "2")])
def test_a_deadlock_names_a_rank_only_if_it_alone_stands_elsewhere(run, line, culprit):
    wait_for_last(run, "communication", line=line)
    assert run.stall(44) == {("hang", culprit, "communication")}


@pytest.mark.parametrize(("count", "culprit"), [(1, "0"), (3, None)])
def test_a_hang_with_nobody_waiting(clock, count, culprit):
    (run := MadeUp(clock, count)).train(4)
    assert run.stall(44) == {("hang", culprit, "other")}


def test_a_rank_that_evaluates_alone_is_no_hang_and_no_straggler(run):
    wait_for_last(run, "evaluation")
    run.stall(120, lambda: setattr(run.ranks[-1], "progress", time.wall()))
    run.train(40)
    assert run.ever == set()


def test_a_rank_that_shows_signs_of_work_gets_ten_minutes(clock):
    wait_for_last(run := MadeUp(clock, 2), "checkpoint", working=True)
    assert run.stall(590) == set()
    assert run.stall(20) == {("hang", "1", "checkpoint")}


def test_a_rank_that_computes_at_startup_is_no_hang(clock):
    wait_for_last(run := MadeUp(clock), "startup")
    busy = run.ranks[-1]
    assert run.stall(100, lambda: setattr(busy, "cpu", busy.cpu + 2)) == set()


def test_slow_but_regular_steps_are_no_hang(clock):
    (rank,) = (run := MadeUp(clock, 1)).ranks
    rank.stands("forward")
    for _ in range(3):
        run.stall(90)
        rank.steps, rank.step_seconds = rank.steps + 1, rank.step_seconds + 90
        rank.progress = time.wall()
    assert run.ever == set()
    assert run.stall(190) == {("hang", "0", "forward")}


def test_a_pause_that_recurs_is_learnt(run):
    def pause():
        wait_for_last(run, "checkpoint")
        found = run.stall(50)
        run.train(10)
        return len(found)

    assert [pause(), pause(), pause()] == [1, 1, 0]


def test_an_idle_notebook_is_no_hang(clock):
    (run := MadeUp(clock, 1)).train(4)
    run.ranks[0].activity["interactive"] = True
    assert run.stall(700) == set()


def test_a_silent_rank_explains_the_others_wait(run):
    wait_for_last(run)
    run.ranks[2].is_silent = True
    run.stall(44)
    assert run.ever == {("silent", "2", None)}
    assert "Ranks 0 and 1 wait for it." in run.message
    run.ranks[2].is_silent = False
    assert run.train(2) == set()


def test_a_crash_names_the_first_to_fail_and_stays(run):
    run.ranks[0].ends("exception", "RuntimeError", by_peer=True)
    assert run.stall(2) == set()  # the culprit is still cleaning up
    run.ranks[1].ends("exception", "ValueError", after=-3)
    run.ranks[1].traceback = replace(stack(7), exception="ValueError", message="bad\nbatch")
    run.ranks[2].ends("stopped", "SIGTERM")
    run.stall(200)
    assert run.ever == {("crash", "1", None)}
    assert run.message.startswith("Rank 1 raised ValueError at model.py:7: bad. Rank 0 failed")


@pytest.mark.parametrize("how", [("stopped", "SIGTERM"), ("exit_status", "143"), ("unknown", "")])
def test_a_job_that_was_stopped_has_not_crashed(run, how):
    run.ranks[0].ends(*how)
    run.ranks[1].ends(*how, after=0.01)
    run.ranks[2].ends("exception", "RuntimeError", after=0.02, by_peer=True)
    assert run.stall(4) == set()


def test_a_crash_on_another_node(clock):
    run = MadeUp(clock, 2, size=4)
    run.ranks[0].ends("exception", "RuntimeError", by_peer=True)
    run.ranks[1].ends("stopped", "SIGTERM", after=0.1)
    assert run.stall(2) == {("crash", None, None)}


def test_a_timeout_is_blamed_on_the_rank_that_was_waited_for(run):
    wait_for_last(run)
    run.stall(20)
    run.ranks[0].ends("exception", "RuntimeError")
    assert run.stall(2) == {("hang", "2", "backward")}


def test_a_run_that_is_stopped_keeps_its_hang(run):
    wait_for_last(run)
    run.stall(44)
    for rank in run.ranks:
        rank.ends("stopped", "SIGINT")
        assert run.stall(20) == {("hang", "2", "backward")}


def time_out(rank):
    """It raises at the line at which `wait_for_last` has it wait."""
    rank.steps += 1  # leaving the loop ends the open step
    rank.ends("exception", "RuntimeError")
    rank.traceback = replace(stack(10), exception="RuntimeError")


def test_a_timeout_is_still_known_after_a_slow_clean_up(run):
    wait_for_last(run)
    run.stall(20)
    run.ranks[0].stands("other", line=99)
    run.ranks[0].progress = time.wall()
    run.stall(14)
    time_out(run.ranks[0])
    assert run.stall(2) == {("hang", "2", "backward")}


def test_a_timeout_is_blamed_on_a_silent_rank(run):
    wait_for_last(run)
    run.ranks[2].is_silent = True
    run.stall(20)
    time_out(run.ranks[0])
    assert run.stall(2) == {("silent", "2", None)}
    assert run.stall(30) == {("silent", "2", None)}


def test_a_timeout_of_a_whole_node_is_blamed_on_another(clock):
    run = MadeUp(clock, 2, size=4)
    wait_for_last(run, "communication", line=10)
    run.stall(20)
    time_out(run.ranks[0])
    assert run.stall(2) == {("hang", None, None)}
    assert "on another node" in run.message


def test_an_exception_at_the_line_of_an_earlier_wait_is_no_timeout(run):
    wait_for_last(run)
    run.stall(20)
    run.train(2)
    time_out(run.ranks[0])
    assert run.stall(2) == {("crash", "0", None)}


def test_an_exception_just_after_a_long_wait_is_no_timeout(run):
    wait_for_last(run)
    run.stall(20)
    run.ranks[0].ends("exception", "KeyError")
    run.ranks[0].traceback = Stack((Frame("/job/model.py", 11, "f", False),), "KeyError")
    assert run.stall(2) == {("crash", "0", None)}


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGHUP"])
def test_a_signal_to_the_whole_job_is_no_ranks_crash(run, signal):
    for number, rank in enumerate(run.ranks):
        rank.ends("signal", signal, after=number / 10)
    assert run.stall(2) == set()
    (shown,) = run.history.status().runs
    assert (shown.state, shown.end.text) == ("stopped", f"was killed by {signal}")


def test_a_killed_rank_has_crashed_although_its_launcher_then_kills_the_rest(run):
    for rank, after in zip(run.ranks, (3, 0, 3), strict=True):
        rank.ends("signal", "SIGKILL", after=after)
    assert run.stall(4) == {("crash", "1", None)}


def test_a_run_that_completes_has_come_out_of_its_hang(run):
    wait_for_last(run, "checkpoint")
    assert run.stall(44) == {("hang", "2", "checkpoint")}
    for rank in run.ranks:
        rank.ends("completed")
    assert run.stall(2) == set()
    assert [finding.cause for finding in run.history.cleared()] == ["hang"]
    assert [rank.stack for rank in run.history.status().runs[0].ranks] == [None] * 3


@pytest.mark.parametrize(("phase", "working"), [("checkpoint", True), ("compile", False)])
def test_a_rank_that_works_with_a_collective_pending_is_no_hang(run, phase, working):
    wait_for_last(run, phase, working=working)
    run.ranks[-1].pending = 1  # such as a receive that it has posted ahead
    assert run.stall(100) == set()


def test_a_rank_that_alone_is_stopped_is_named_once_the_others_are_left_waiting(run):
    wait_for_last(run)
    run.ranks[2].ends("stopped", "SIGTERM")
    assert run.stall(30) == set()
    assert run.stall(10) == {("crash", "2", None)}
    assert "stopped by SIGTERM, but the job goes on. Ranks 0 and 1 wait for it." in run.message
