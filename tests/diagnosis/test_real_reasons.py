"""Each reason that can be caused without a GPU, in an unmodified job, beside its near miss."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.diagnosis.steering import Steered
from tests.support.jobs import node_directory
from tests.support.namespaces import unshare
from tests.support.scrape import scrape
from trainstat.node.reader import Reader

pytestmark = pytest.mark.full
JOB = Path(__file__).with_name("troubled_job.py")
SMALL = "mount -t tmpfs -o size=4m none"


@pytest.mark.parametrize(
    ("trouble", "before", "reason", "evidence"),
    [
        ("save", f"{SMALL} small", "disk_full", "small had 0 of 4 MiB free"),
        ("log", f"{SMALL} small", "disk_full", "No space left on device"),
        ("save_where_writes_fail", "ulimit -f 4096", None, "in checkpoint"),
        ("large_batches", f"{SMALL} /dev/shm", "shared_memory", "of 4 MiB free"),
        ("worker_bus_error", f"{SMALL} /dev/shm", "shared_memory", "of 4 MiB free"),
        ("worker_bus_error", "mount -t tmpfs -o size=1g none /dev/shm", "loader_worker", "died"),
        ("worker_killed", "true", "loader_worker", "DataLoader worker"),
        ("worker_raises", "true", "program", "'label'"),
        ("allocate", "true", "host_memory", "can't allocate memory"),
    ],
)
def test_a_crash(jobs, tmp_path, trouble, before, reason, evidence):
    (tmp_path / "small").mkdir()
    shell = ["sh", "-c", f'cd {tmp_path} && {before} && exec "$@"', "sh"]
    shell = [*unshare("--mount"), *shell] if "mount" in before else shell
    program = sys.executable, JOB, f"alone,{trouble}", tmp_path / "orders"
    job = jobs.command("-m", "trainstat", "run", "--summary=s.json", "--", *program, under=shell)
    assert job.process.wait(240) == 1, job.log.read_text()
    [finding] = json.loads((tmp_path / "s.json").read_text())["findings"]
    assert (finding["cause"], finding["reason"]) == ("crash", reason), finding
    assert evidence in finding["message"]


def test_the_launcher_tells_a_status_that_nobody_else_saw(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINSTAT_LINGER", "500")
    with Steered("segfault", tmp_path, program=(JOB,)) as job:
        [finding] = job.ended()["findings"]
    assert (finding["rank"], finding["reason"]) == ("1", None)
    endings = {s.identity.rank: s.ending for s in Reader(node_directory(job.port), 500).snapshots()}
    assert (endings["1"].reason, endings["1"].detail) == ("signal", "SIGSEGV")


STORIES = {
    "shared_core": ("straggler", "cpu", "it has no core"),
    "sleepy": ("straggler", None, "holds the others up"),
    "other_collective": ("hang", "mismatch", "entered broadcast at troubled_job.py:"),
    "other_group": ("hang", "mismatch", "entered all_reduce in group 1 at troubled_job.py:"),
    "late": ("hang", None, "Ranks 0 and 2 wait for it"),
}


def told(job, cause, reason, evidence):
    def found():
        return [each for each in job.status()["findings"] if each["cause"] == cause]

    [finding] = job.until(found)
    assert (finding["rank"], finding["reason"]) == ("1", reason), finding
    assert evidence in finding["message"]
    if reason == "mismatch":
        assert "where ranks 0 and 2 entered all_reduce at troubled_job.py:" in finding["message"]
    labels = {"rank": "1", "cause": cause} | ({"reason": reason} if reason else {})
    job.until(lambda: scrape(job.port).select("finding", **labels))
    job.process.terminate()


def test_stragglers_and_hangs(tmp_path):
    """One test, so that the jobs wait for the rules' patience at the same time."""
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        jobs = [stack.enter_context(Steered(name, tmp_path, program=(JOB,))) for name in STORIES]
        stories = zip(jobs, STORIES.values(), strict=True)
        for story in [threads.submit(told, job, *expected) for job, expected in stories]:
            story.result()
