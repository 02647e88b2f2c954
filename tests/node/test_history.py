"""The history, and the document that is made from it."""

import json
import sys

import pytest
from msgspec.structs import replace

import trainstat
from tests.diagnosis.made_up import MadeUp, stack
from tests.support import get, wait_for
from trainstat import catalog
from trainstat.diagnosis.table import KEPT_SECONDS, Table
from trainstat.model.snapshot import Point
from trainstat.node import history
from trainstat.node.history import History


def status(port, **headers):
    return json.loads(get(f"http://127.0.0.1:{port}/status.json", headers))


def test_a_table_keeps_half_an_hour_in_bounded_memory():
    table, row = Table(), dict.fromkeys(range(200), 1.0)
    for second in range(2400):
        table.add(second, row if second > 500 else {})
    assert table.times[-1] - table.times[0] == pytest.approx(KEPT_SECONDS, abs=20)
    assert 256 * sum(map(sys.getsizeof, table._rows)) < 80 * 2**20


def test_a_runs_figures(clock):
    made_up = MadeUp(clock, 12)
    for number, rank in enumerate(made_up.ranks):
        rank.logs("loss", 0, float(number))
        rank.samples.append(Point(catalog.RANKS_PER_SAMPLE.name, {}, 4.0))
    made_up.train(20)
    (run,) = made_up.history.status().runs
    assert [rank.rank for rank in run.ranks] == [str(number) for number in range(12)]
    assert (run.state, run.loop, run.loss) == ("running", "train", pytest.approx(5.5))
    assert run.seconds_left == pytest.approx((100_000 - 200) / 10, rel=0.02)
    assert run.phases == pytest.approx({"data": 0.1, "forward": 0.3, "backward": 0.6})
    assert run.goodput == pytest.approx(0.9)
    assert run.tokens_per_second is None
    assert [chart.key for chart in run.charts] == ["throughput", "loss", "data_wait", "memory"]
    assert {len(chart.lines[0].values) for chart in run.charts} == {len(run.chart_times)}
    for rank in made_up.ranks:
        rank.ends("completed")
    made_up.tick()
    (run,) = made_up.history.status().runs
    assert (run.state, run.samples_per_second) == ("finished", pytest.approx(240, rel=0.01))


@pytest.mark.parametrize(
    "keys", [("train_loss", "test_loss"), ("total_loss", "kl_loss"), ("loss", "train_loss")]
)
def test_a_runs_loss_is_that_of_its_training(clock, keys):
    made_up = MadeUp(clock, 1)
    made_up.ranks[0].samples = [
        Point(metric.name, {"name": "default", "key": key}, value)
        for key, loss in zip(keys, (1.0, 2.0), strict=True)
        for metric, value in ((catalog.NONFINITE, 0.0), (catalog.SCALAR, loss))
    ]
    made_up.train(2)
    assert made_up.history.status().runs[0].loss == 1.0


def test_a_stall_is_no_goodput(clock):
    (rank,) = (made_up := MadeUp(clock, 1)).ranks
    made_up.train(20)
    made_up.stall(20)
    rank.step_seconds += 20
    made_up.train(20)
    assert made_up.history.status().runs[0].goodput == pytest.approx(0.6)


def test_compiling_within_a_step_is_no_goodput(clock):
    (rank,) = (made_up := MadeUp(clock, 1)).ranks
    rank.stands("compile")
    made_up.stall(30)
    rank.step_seconds += 30
    made_up.train(20)
    assert made_up.history.status().runs[0].goodput == pytest.approx(18 / 50)


def test_the_time_left_after_the_step_count_has_started_again(clock):
    (rank,) = (made_up := MadeUp(clock, 1)).ranks
    made_up.train(60)
    rank.steps = 0
    made_up.train(20)
    seconds_left = made_up.history.status().runs[0].seconds_left
    assert seconds_left == pytest.approx((100_000 - 200) / 10, rel=0.02)


def test_a_live_runs_time_is_that_of_its_live_ranks(clock):
    made_up = MadeUp(clock, 2)
    made_up.ranks[1].seconds["startup"] = 100
    made_up.ranks[1].ends("completed")
    made_up.train(20)
    assert "startup" not in made_up.history.status().runs[0].phases


def test_a_restart_is_a_new_run_and_the_old_one_stays(clock):
    old = MadeUp(clock)
    old.train(4)
    for rank in old.ranks:
        rank.ends("signal", "SIGSEGV")
    assert old.stall(2) == {("crash", "0", None)}
    new = MadeUp(clock, history=old.history)
    new.ranks[1:] = old.ranks[1:]  # they linger
    assert new.stall(4) == set()
    running, died = new.history.status().runs
    assert (running.state, len(running.ranks)) == ("running", 1)
    assert (died.end.text, len(died.findings)) == ("rank 0 was killed by SIGSEGV", 1)


def test_only_so_many_ended_runs_stay(clock):
    shared = History(messages=True)
    for number in range(history.MAX_ENDED_RUNS + 2):
        run = MadeUp(clock, 1, name=str(number), history=shared)
        run.ranks[0].ends("completed")
        run.stall(18)
    assert [int(run.name) for run in shared.status().runs] == [*range(21, 1, -1)]


def test_a_rank_whose_snapshot_vanishes_is_forgotten(clock):
    run = MadeUp(clock)
    run.train(4)
    del run.ranks[2]
    run.train(60)
    assert (run.ever, len(run.history.status().runs[0].ranks)) == (set(), 2)


@pytest.mark.parametrize("messages", [True, False])
def test_messages_are_only_for_a_private_server(clock, messages):
    run = MadeUp(clock, 1, history=History(messages=messages))
    run.ranks[0].ends("exception", "KeyError")
    run.ranks[0].traceback = replace(stack(1), exception="KeyError", message="patient 7")
    run.tick()
    assert ("patient 7" in repr(run.history.status())) == messages


def test_a_rank_that_serves_alone_has_a_status():
    port = trainstat.start(port=0).port
    trainstat.record(trainstat.MemoryPoolStats(pool_hits=3, pool_misses=1), name="small")
    (rank,) = status(port)["runs"][0]["ranks"]
    assert [(pool["name"], pool["hit_share"]) for pool in rank["pools"]] == [("small", 0.75)]
    assert (rank["phase"], rank["phases"], rank["loops"]) == (None, None, [])


@pytest.mark.full
def test_a_stalled_rank_shows_its_stack_and_a_crashed_one_its_traceback(jobs, port):
    keeper = jobs.rank(run="keeper")  # so that the server stays
    job = jobs.script(
        "trainstat.start(run='job', linger=0)\n"
        "def load(secret):\n"
        "    with trainstat.phase('load'):\n"
        "        input()\n"
        "    raise KeyError('no label')\n"
        "trainstat.log({'loss': 1})\n"
        "load('hunter2')\n"
    )

    def rank():
        return next((run["ranks"][0] for run in status(port)["runs"] if run["name"] == "job"), {})

    stalled = wait_for(lambda: (shown := rank()).get("stack") and shown, 120)
    assert [frame["function"] for frame in stalled["stack"]["frames"]] == ["<module>", "load"]
    assert stalled["phase"] == "load"
    job.send("")
    wait_for(lambda: rank()["state"] == "died", 120)
    (finding,) = status(port)["findings"]
    assert "raised KeyError at script1.py:7: 'no label'." in finding["message"]
    assert "hunter2" not in json.dumps([stalled, status(port)])
    assert keeper.end() == 0
