"""Processes that have started an exporter, but measured nothing yet."""

import pytest

import trainstat
from tests.support import wait_for
from tests.support.scrape import scrape
from trainstat import catalog
from trainstat.model.values import Labelled
from trainstat.outputs import subjects
from trainstat.store.store import DEFAULT, RANK

AT_ONCE = "trainstat.outputs.subjects.GRACE_SECONDS = 0; exporter = trainstat.start()\n"


def pids(port):
    shown = scrape(port).select("rank_pid")
    return {(sample.labels["run"], sample.labels["rank"]): sample.value for sample in shown}


@pytest.mark.full
def test_a_job_that_hangs_before_its_first_step_appears(jobs, port):
    jobs.script("trainstat.start(run='job'); time.sleep(600)", RANK=2)
    wait_for(lambda: scrape(port).states(run="job") == {"2": "running"})


def test_it_gives_its_name_up_to_a_process_with_data(jobs, port, monkeypatch):
    monkeypatch.setattr(subjects, "GRACE_SECONDS", 0)
    DEFAULT.update(RANK, {Labelled(catalog.ERRORS, ("made-up",)): 1})  # no data of a loop
    assert trainstat.start(run="job").flush(20)
    assert scrape(port).states(run="job") == {"0": "running"}
    rank = jobs.rank()
    assert pids(port) == {("job", "0"): rank.process.pid}
    assert rank.warnings() == []


@pytest.mark.full
@pytest.mark.parametrize("rank", ["0", "4"])
def test_a_parent_that_spawns_ranks_is_none_and_its_crash_erases_nothing(jobs, port, rank):
    parent = jobs.python(TRAINSTAT_RUN="job")
    parent.run(AT_ONCE + "exporter.flush(20)")
    code = f"import trainstat; trainstat.start(rank={rank}); trainstat.step(5); input()"
    child = parent.run(
        "import subprocess\n"
        f"child = subprocess.Popen([sys.executable, '-c', {code!r}], stdin=subprocess.PIPE)\n"
        "result = child.pid"
    )
    wait_for(lambda: pids(port) == {("job", rank): child})
    parent.send("child.communicate(b'\\n'); 1 / 0")
    assert parent.end() == 1
    assert scrape(port).states() == {rank: "finished"}
    assert scrape(port).value("training_samples_total") == 5


@pytest.mark.full
def test_a_restart_that_hangs_replaces_its_dead_self(jobs, port):
    jobs.rank().process.kill()
    again = jobs.python(TRAINSTAT_RUN="job")
    again.run(AT_ONCE + "exporter.flush(20)")
    assert pids(port) == {("job", "0"): again.process.pid}
    assert scrape(port).states() == {"0": "running"}
