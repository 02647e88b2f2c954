"""Release 0.1.0, taken from git's history, shares a node with today's code."""

import subprocess

import pytest

from tests.support import ROOT, wait_for
from tests.support.scrape import scrape

RELEASE = "9279167"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment of a process that imports the release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": folder / "src"}


@pytest.mark.optional
@pytest.mark.parametrize("old_server", [True, False])
def test_either_server_serves_both_ranks(jobs, port, released, old_server):
    jobs.command("-m", "trainstat", "serve", **(released if old_server else {}))
    wait_for(lambda: scrape(port))
    old, new = jobs.rank(0, freed=5, **released), jobs.rank(1, freed=7)
    has_store = "result = 'trainstat.store' in sys.modules"
    assert (old.run(has_store), new.run(has_store)) == (False, True)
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
