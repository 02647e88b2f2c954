"""A process that adopts orphans, and waits for all its children, must not wait for our server."""

from pathlib import Path

import pytest

from tests.support.jobs import on_demand_servers
from tests.support.namespaces import unshare
from tests.support.scrape import scrape

SUBREAPER = "import ctypes; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0"
WAIT_FOR_ALL = """
result = []
try:
    while True: result.append(os.wait()[1])
except ChildProcessError: pass
"""
pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=["subreaper", pytest.param("pid-1", marks=pytest.mark.optional)])
def reaper(request, jobs):
    if request.param == "pid-1":
        return jobs.python(under=unshare("--pid", "--fork", "--kill-child"), TRAINSTAT_LINGER=3600)
    job = jobs.python(TRAINSTAT_LINGER=3600)
    job.run(SUBREAPER)
    return job


def test_a_rank_that_adopts_orphans_has_only_its_own_children(reaper, port):
    reaper.run("import warnings; warnings.simplefilter('ignore', DeprecationWarning)")
    assert reaper.run(
        "exporter = trainstat.start(); trainstat.step(1); result = exporter.flush(20)"
    )
    assert scrape(port).states() == {"0": "running"}
    assert on_demand_servers(port) == []
    assert reaper.run(f"os.fork() or os._exit(0)\n{WAIT_FOR_ALL}") == [0]
    assert (reaper.end(), reaper.warnings()) == (0, [])


@pytest.mark.optional
@pytest.mark.skipif(
    not all(Path("/proc/thread-self", name).exists() for name in ("wchan", "children")),
    reason="this kernel does not say what a process waits for",
)
def test_the_server_does_not_linger_while_the_ranks_parent_waits_for_it(reaper, port):
    reaper.run(
        "import subprocess\n"
        "code = 'import trainstat; trainstat.start(); trainstat.step(1)'\n"
        "subprocess.run([sys.executable, '-c', code], check=True)"
    )
    assert scrape(port).states() == {"0": "finished"}
    assert reaper.run(WAIT_FOR_ALL) == [0]
