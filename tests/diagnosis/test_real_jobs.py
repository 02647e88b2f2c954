"""Unmodified jobs of three ranks or one, with the thresholds that users get."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.diagnosis.steering import Steered, brief
from tests.support.scrape import scrape

pytestmark = pytest.mark.full


def let_run_see_it(job):
    """`run` reads the ranks by itself, and may be some seconds behind the server."""
    job.until(lambda: (status := job.status())["time"] - status["findings"][0]["since"] > 55)


def ddp(job):
    job.until_training()
    job.finds_nothing(45)
    job.give("slow:1:backward leak:2")
    slow = ("straggler", "1", "backward"), ("memory_leak", "2", None)
    job.finds(*slow)
    job.give("hang:2:backward")
    _, message = job.finds(("hang", "2", "backward"), besides=slow)["hang"]
    assert "at steered_job.py:" in message
    assert "Ranks 0 and 1 wait for it." in message
    assert [rank["state"] for rank in job.ranks()] == ["waiting", "waiting", "hung"]
    let_run_see_it(job)
    job.give("")
    job.until_training(job.ranks()[0]["step"] + 8)
    assert "hang" not in [finding["cause"] for finding in job.status()["findings"]]
    job.give("raise:1:forward")
    summary = job.ended()
    crashes = [finding for finding in summary["findings"] if finding["cause"] == "crash"]
    assert brief(crashes) == {("crash", "1", "forward")}
    assert ("hang", "2", "backward") in brief(summary["cleared"])
    assert "Rank 1 raised ValueError in forward, at steered_job.py:" in job.log.read_text()


def fsdp(job):
    job.until_training()
    job.give("evaluate:0")
    job.finds_nothing(55)
    job.give("slow:all:data")
    job.finds(starved := ("input_bound", None, "data"))
    job.give("hang:1:between")
    job.finds(("hang", "1", "other"), besides=[starved])
    let_run_see_it(job)
    job.process.terminate()
    summary = job.ended()
    assert brief(summary["findings"]) == {("hang", "1", "other")}
    assert summary["runs"][0]["state"] == "stopped"


def pipeline(job):
    job.until_training()
    job.finds_nothing(45)
    job.give("slow:0:forward nan:2")
    slow = ("straggler", "0", "forward"), ("nonfinite", "2", None)
    job.finds(*slow)
    job.give("hang:1:forward")
    job.finds(("hang", "1", "forward"), besides=slow)


def alone(job):
    job.until_training()
    os.mkfifo(job.orders.with_suffix(".pt"))  # `torch.save` opens it with the GIL held
    job.give("save:0")
    job.finds(("hang", "0", "checkpoint"))
    assert scrape(job.port).value("rank_phase_seconds_total", phase="checkpoint") > 35


def test_each_fault_is_found_and_nothing_else_is(tmp_path):
    """One test, so that the jobs wait for the rules' patience at the same time."""
    pytest.importorskip("torch")
    stories = {ddp: "turns:all:forward save:0", fsdp: "", pipeline: "", alone: ""}
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        jobs = [stack.enter_context(Steered(s.__name__, tmp_path, stories[s])) for s in stories]
        for told in [threads.submit(story, job) for story, job in zip(stories, jobs, strict=True)]:
            told.result()
