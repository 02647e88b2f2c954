"""Each release, taken from git's history, shares a node with today's code."""

import json
import subprocess

import pytest

from tests.support import ROOT, wait_for
from tests.support.scrape import scrape

RELEASES = {"0.1.0": "9279167", "0.2.0": "5ac064c"}


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """The environment of a process that imports the release."""
    folder, commit = tmp_path_factory.mktemp("release"), RELEASES[request.param]
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {commit}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": folder / "src"}


@pytest.mark.optional
@pytest.mark.parametrize("old_server", [True, False])
def test_either_server_serves_both_ranks(jobs, port, released, old_server):
    jobs.command("-m", "trainstat", "serve", **(released if old_server else {}))
    wait_for(lambda: scrape(port))
    old, new = jobs.rank(0, freed=5, **released), jobs.rank(1, freed=7)
    is_released = f"result = trainstat.__file__.startswith({str(released['PYTHONPATH'])!r})"
    assert (old.run(is_released), new.run(is_released)) == (True, False)
    for rank in (old, new):
        assert rank.run("list(trainstat.track('abc', samples=2)); result = exporter.flush(20)")

    shown = scrape(port)
    assert shown.states() == {"0": "running", "1": "running"}
    assert shown.by("rank", "gc_freed_bytes_total") == {"0": 5, "1": 7}
    assert shown.by("rank", "training_step_duration_seconds_count") == {"0": 3, "1": 3}
    assert shown.value("exporter_errors_total", kind="snapshot") == 0

    old.process.kill()
    assert new.end() == 0
    wait_for(lambda: scrape(port).states() == {"0": "died", "1": "finished"})
    assert old.warnings() == new.warnings() == []


@pytest.mark.optional
@pytest.mark.parametrize("released", ["0.2.0"], indirect=True)
@pytest.mark.parametrize("old_server", [True, False])
def test_either_status_command_reads_the_other_server(jobs, port, released, old_server):
    server, client = (released, {}) if old_server else ({}, released)
    jobs.command("-m", "trainstat", "serve", **server)
    wait_for(lambda: scrape(port))
    jobs.rank(0).run("list(trainstat.track('abc', samples=2)); exporter.flush(20)")
    status = jobs.command("-m", "trainstat", "status", "--json", **client)
    assert [run["name"] for run in json.load(status.process.stdout)["runs"]] == ["job"]


STARVED = """
import time
def batches():
    while True:
        yield time.sleep(0.08)
trainstat.start()
for _ in trainstat.track(batches(), samples=1, name="train"):
    time.sleep(0.02)
"""


@pytest.mark.full
@pytest.mark.optional
def test_a_released_rank_behind_a_new_server_is_diagnosed(jobs, port, released):
    jobs.command("-m", "trainstat", "serve")
    wait_for(lambda: scrape(port))
    jobs.script(STARVED, **released)
    wait_for(lambda: scrape(port).value("finding", cause="input_bound", rank="0"), 180, 1)
    assert scrape(port).value("rank_symptom", sure="true") == pytest.approx(0.8, abs=0.15)
