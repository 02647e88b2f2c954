"""`trainstat run` around programs that report for themselves."""

import sys

import pytest

from tests.support import free_port, wait_for
from tests.support.receivers import HttpReceiver, points
from tests.support.scrape import scrape
from tests.text.samples import GC

pytestmark = pytest.mark.full

BOTH = f"""
import os, sys, trainstat
print({GC!r}, flush=True); input()
exporter = trainstat.start(SETTINGS); trainstat.record(trainstat.GcStats()); exporter.flush(20)
print({GC!r}, flush=True)
"""


def run(jobs, code, *options, **environment):
    command = ["-m", "trainstat", "run", *options, "--", sys.executable, "-c", code]
    return jobs.command(*command, **environment)


def ranks(port, metric):
    return {(s.labels["run"], s.labels["rank"]): s.value for s in scrape(port).select(metric)}


@pytest.mark.parametrize(
    ("settings", "name"), [("", ("job", "0")), ("run='mine', rank=3", ("mine", "3"))]
)
def test_printed_and_own_records_add_up_in_one_rank(jobs, settings, name):
    port = free_port()
    code = BOTH.replace("SETTINGS", settings) + "raise KeyError"
    job = run(jobs, code, "--run", "job", "--port", port, "--linger", 10)
    wait_for(lambda: ranks(port, "gc_cycles_total") == {("job", "0"): 1})
    assert scrape(port).select("rank_pid") == scrape(port).select("rank_memory_bytes") == []
    job.send("")
    assert job.end() == 1
    assert ranks(port, "gc_cycles_total") == {name: 3}
    assert ranks(port, "rank_info") == {name: 1}
    assert scrape(port).value("rank_exit_info", detail="KeyError") == 1
    [said] = [line for line in job.warnings() if line.startswith("trainstat")]
    assert said.startswith("trainstat: crash (program)")


def test_pushed_parts_are_separate_series_of_one_rank(jobs):
    with HttpReceiver() as receiver:
        settings = {"TRAINSTAT_SERVE": "off", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        job = run(jobs, BOTH.replace("SETTINGS", ""), "--run", "job", **settings)
        job.send("")
        assert job.end() == 0
    last = {}
    for request in receiver.requests:
        resource = request.resource_metrics[0].resource
        last[next(a for a in resource.attributes if "instance" in a.key).value.string_value] = (
            request
        )
    assert sum(points(last.values(), "trainstat_gc_cycles_total")) == 3
    assert points(last.values(), "trainstat_rank_info") == [1]


def test_many_ranks_under_a_launcher_that_fails(jobs, port):
    rank = f"import os, trainstat; trainstat.start(); trainstat.record(trainstat.GcStats()); os.write(1, (os.environ['RANK'] + ': ' + {GC!r} + chr(10)).encode())"  # noqa: E501
    launcher = f"""
import os, subprocess, sys
ranks = [{{**os.environ, "RANK": str(rank), "WORLD_SIZE": "8"}} for rank in (4, 5, 6)]
for each in [subprocess.Popen([sys.executable, "-c", {rank!r}], env=env) for env in ranks]:
    each.wait()
sys.exit(1)
"""
    assert run(jobs, launcher, "--run", "job").end() == 1
    assert ranks(port, "gc_cycles_total") == {("job", rank): 2 for rank in "456"}
    assert scrape(port).states() == dict.fromkeys("456", "finished")


def test_the_childs_status_reaches_its_rank_without_the_kernels_help(jobs, port):
    code = (
        "import os, trainstat; from trainstat.runtime import procfs\n"
        "procfs.identify = lambda pid: procfs.Process(pid, 1, 'pid:[1]')\n"
        "trainstat.step(1); trainstat.start().flush(20); raise SystemExit(6)"
    )
    assert run(jobs, code).end() == 6
    assert scrape(port).by("detail", "rank_exit_info", reason="exit_status") == {"6": 1}


def test_a_program_that_only_prints_gets_its_status(jobs, port):
    assert run(jobs, f"import os; print({GC!r}, flush=True); os.kill(os.getpid(), 9)").end() == -9
    assert scrape(port).by("detail", "rank_exit_info", reason="signal") == {"SIGKILL": 1}


def test_every_rank_of_the_largest_job_lingers(jobs, port, monkeypatch):
    monkeypatch.setenv("TRAINSTAT_LINGER", "600")
    job = run(jobs, f"for rank in range(256): print(f'{{rank}}:', {GC!r})")
    job.process.communicate(timeout=300)
    assert scrape(port).states() == {str(rank): "finished" for rank in range(256)}
