import json
import signal
import sys

import pytest

from tests.support import wait_for

pytestmark = pytest.mark.full

# It counts as a PyTorch job, without the seconds that the import takes.
JOB = """
import sys, time, trainstat
trainstat.start(run="a\\x1b[2Jb")
for batch in trainstat.track(range(5), name="train", samples=8):
    time.sleep(0.01)
    trainstat.progress(batch + 1, total=5, name="train")
sys.modules["torch"] = type(sys)("torch")
"""


def run(jobs, code, *options, **environment):
    file = jobs.folder / "summary.json"
    command = ["run", "--no-instrument", f"--summary={file}", *options, "--", sys.executable]
    job = jobs.command("-m", "trainstat", *command, "-c", code, **environment)
    status = job.end()
    summary = json.loads(file.read_text())
    assert summary["status"] == status
    return summary, job.log.read_text()


@pytest.mark.parametrize(
    "setting", [{}, {"TRAINSTAT_SERVE": "off"}, {"TRAINSTAT_PORT": 0}], ids=str
)
def test_the_summary_covers_this_commands_ranks_however_they_are_served(jobs, setting):
    jobs.rank(run="neighbour")
    summary, printed = run(jobs, JOB + "raise ValueError('bad')", **setting)
    (only,) = summary["runs"]
    assert (only["state"], only["step"], only["ranks"][0]["loops"][0]["samples"]) == ("died", 5, 40)
    assert 0 < only["goodput"] < 1
    assert [(finding["cause"], finding["rank"]) for finding in summary["findings"]] == [
        ("crash", "0")
    ]
    assert "trainstat: a\\x1b[2Jb (1 rank, " in printed
    for part in ("failed: raised ValueError", "step 5 of 5", "samples/s", "Goodput", "Finding"):
        assert part in printed


@pytest.mark.parametrize(("neighbour", "causes"), [("another", ["crash"]), ("job", [])])
def test_no_other_node_is_blamed_while_the_run_has_other_ranks_here(jobs, neighbour, causes):
    jobs.rank(0, run=neighbour, WORLD_SIZE=2)
    code = "import trainstat; trainstat.start(); trainstat.log({'loss': 1})\n"
    code += "raise RuntimeError('Connection closed by peer')"
    summary, _ = run(jobs, code, "--run=job", RANK=1, WORLD_SIZE=2)
    assert [finding["cause"] for finding in summary["findings"]] == causes


def test_the_file_may_be_a_pipe(jobs):
    job = jobs.command("-m", "trainstat", "run", "--summary=/dev/fd/1", "--", "true")
    assert json.load(job.process.stdout)["status"] == job.end() == 0


def test_quiet_prints_none(jobs):
    summary, printed = run(jobs, JOB, "--quiet")
    assert (summary["runs"][0]["end"]["reason"], "Goodput" in printed) == ("completed", False)


def test_a_program_that_only_prints_gets_the_file_alone(jobs):
    record = "pool_hits: 3, pool_misses: 1, buffers_returned: 0, total_pooled_memory: 0"
    summary, printed = run(jobs, f"print('MemoryPoolStats {{ {record} }}')")
    assert (summary["runs"][0]["ranks"][0]["pools"][0]["hit_share"], printed) == (0.75, "")


def test_a_file_that_cannot_be_written_is_refused_before_the_job(jobs):
    job = jobs.command("-m", "trainstat", "run", f"--summary={jobs.folder}/no/file", "--", "true")
    assert job.end() == 2
    assert "missing or read-only" in job.log.read_text()


@pytest.mark.parametrize(
    ("options", "serve", "times"), [((), "process", 1), (["--quiet"], "process", 0), ((), "off", 0)]
)
def test_the_pages_address_is_printed_once_when_a_rank_trains(jobs, port, options, serve, times):
    code = (
        "import trainstat; e = trainstat.start(); trainstat.log({'lr': 1}); e.flush(20); print()\n"
    )
    code += "input(); trainstat.step(1); e.flush(20); input(); trainstat.step(1)"
    command = "-m", "trainstat", "run", *options, "--", sys.executable, "-uc", code
    job = jobs.command(*command, TRAINSTAT_SERVE=serve)
    line = f"trainstat: status page at http://127.0.0.1:{port}/\n"
    job.process.stdout.readline()
    assert line not in job.log.read_text()
    job.send("")
    wait_for(lambda: job.log.read_text().count(line) == times)
    job.send("")
    assert job.end() == 0
    assert job.log.read_text().count("trainstat: status page") == times


PREEMPTED = """
import signal, sys, time, trainstat
warned = []
signal.signal(signal.{}, lambda *_: warned.append(1))
trainstat.start(); trainstat.step(1); print(flush=True)
while not warned:
    time.sleep(0.01)
{}
"""


@pytest.mark.parametrize(
    ("name", "code", "status", "state"),
    [
        ("SIGTERM", "sys.exit(1)", 1, "stopped"),
        ("SIGUSR1", "raise SystemExit(99)", 99, "stopped"),
        ("SIGTERM", "raise OSError('cannot save')", 1, "died"),
        ("SIGWINCH", "sys.exit(1)", 1, "died"),
    ],
)
def test_a_job_that_is_warned_saves_and_exits_has_not_crashed(jobs, name, code, status, state):
    file = jobs.folder / "summary.json"
    command = "run", f"--summary={file}", "--", sys.executable, "-c", PREEMPTED.format(name, code)
    job = jobs.command("-m", "trainstat", *command)
    job.process.stdout.readline()
    job.process.send_signal(getattr(signal, name))
    assert job.end() == status
    summary = json.loads(file.read_text())
    assert (summary["runs"][0]["state"], len(summary["findings"])) == (state, state == "died")


def test_a_warning_does_not_excuse_a_program_that_starts_after_it(jobs):
    file, crash = jobs.folder / "summary.json", JOB + "sys.exit(1)"
    script = 'trap "warned=1" USR1; echo; until [ $warned ]; do sleep 0.1; done; sleep 0.1; "$@"'
    command = "sh", "-c", script, "sh", sys.executable, "-c", crash
    job = jobs.command("-m", "trainstat", "run", f"--summary={file}", "--", *command)
    job.process.stdout.readline()
    job.process.send_signal(signal.SIGUSR1)
    assert job.end() == 1
    assert [finding["cause"] for finding in json.loads(file.read_text())["findings"]] == ["crash"]
