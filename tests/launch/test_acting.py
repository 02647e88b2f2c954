"""Findings on stderr, `--on-finding` and `--stop-on`, with jobs that need no PyTorch."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli.test_status import status
from tests.support import free_port, wait_for
from trainstat.launch import handler
from trainstat.model.finding import Finding

# Its ranks meet in files. Rank 1 does as its second argument says, after ten steps.
RANK = """
import os, signal, subprocess, sys, time, trainstat
from pathlib import Path
folder, fate, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
trainstat.start(run="job")
if rank and fate == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    code = "import os, time; os.fork() or (print(os.getpid(), flush=True), time.sleep(600))"
    subprocess.run([sys.executable, "-c", code], start_new_session=True)
for step in trainstat.track(range(10**6), name="train", samples=1):
    with trainstat.phase("forward"):
        time.sleep(0.05)
        while rank and step == 10 and fate in ("hang", "deaf") and not (folder / "go").exists():
            time.sleep(0.2)
    trainstat.log({"loss": float("nan" if rank and step > 10 and fate == "nan" else 1)})
    with trainstat.phase("communication"):
        (folder / f"{rank}.{step}").touch()
        while not (folder / f"{1 - rank}.{step}").exists():
            time.sleep(0.01)
"""
CRASH = "import trainstat; trainstat.start(); trainstat.step(1); raise KeyError('$(touch pwned)')"


def start(jobs, fate, *options, ranks=(0, 1), **variables):
    (script := jobs.folder / "rank.py").write_text(RANK)
    one = shlex.join([sys.executable, str(script), str(jobs.folder), fate])
    shell = "".join(f"RANK={rank} {one} & " for rank in ranks) + "wait"
    command = "run", "--no-instrument", *options, "--", "sh", "-c", shell
    variables |= {"WORLD_SIZE": 2, "TRAINSTAT_THRESHOLDS": "hang_seconds=15"}
    return jobs.command("-m", "trainstat", *command, **variables)


def processes_of(folder):
    def is_ours(path):
        try:
            return os.fsencode(folder / "rank.py") in (path / "cmdline").read_bytes()
        except OSError:
            return False

    return [int(path.name) for path in Path("/proc").glob("[0-9]*") if is_ours(path)]


@pytest.fixture(autouse=True)
def _no_rank_is_left(jobs):
    yield
    for pid in processes_of(jobs.folder):
        os.kill(pid, 9)


@pytest.mark.full
def test_a_finding_is_told_once_and_then_as_cleared(jobs, tmp_path):
    job = start(jobs, "hang", f"--on-finding=cat >> {tmp_path}/told; echo noise; exit 3")
    wait_for(lambda: "ended with status 3" in job.log.read_text(), 120, 0.5)
    (tmp_path / "go").touch()
    wait_for(lambda: "cleared: hang in job, rank 1\n" in job.log.read_text(), 120, 0.5)
    [line] = (tmp_path / "told").read_text().splitlines()
    assert (json.loads(line)["cause"], json.loads(line)["ranks"]) == ("hang", ["1"])
    assert job.log.read_text().count("trainstat: hang in job: Rank 1 has made no progress") == 1
    assert ("noise" in job.log.read_text(), job.process.poll()) == (True, None)


@pytest.mark.full
def test_a_stop_saves_the_stacks_asks_kills_and_leaves_nothing(jobs, tmp_path):
    summary = tmp_path / "summary.json"
    job = start(jobs, "deaf", "--stop-on=hang", "--stop-after=0", "--quiet", f"--summary={summary}")
    orphan = Path("/proc", job.process.stdout.readline().strip())
    assert job.process.wait(240) == 75
    assert processes_of(tmp_path) == []
    assert not orphan.exists() or b") Z " in (orphan / "stat").read_bytes()
    [run] = (found := json.loads(summary.read_text()))["runs"]
    assert (found["status"], run["command"]["stopped_for"]["rank"]) == (75, "1")
    assert run["ranks"][0]["end"]["detail"] == "SIGTERM"
    assert [each["cause"] for each in found["findings"]] == ["hang"]
    assert all(f"stack of rank {rank}, innermost" in job.log.read_text() for rank in "01")


@pytest.mark.full
@pytest.mark.parametrize(("fate", "cause"), [("hang", "hang"), ("nan", "nonfinite")])
def test_with_a_record_all_machines_stop_and_one_tells(jobs, tmp_path, fate, cause):
    options = f"--record={tmp_path}/record", f"--stop-on=crash,{cause}", "--stop-after=2"
    machines = [
        start(
            *(jobs, fate, *options, f"--on-finding=echo {rank} >> {tmp_path}/told"),
            ranks=[rank],
            TRAINSTAT_PORT=free_port(),
            TRAINSTAT_NODE_NAME=f"node{rank}",
        )
        for rank in (0, 1)
    ]
    assert [job.process.wait(240) for job in machines] == [75, 75]
    assert "1" in (tmp_path / "told").read_text().split()
    [run] = json.loads(status(tmp_path / "record", "--json"))["runs"]
    assert (run["state"], [each["rank"] for each in run["findings"]]) == ("stopped", ["1"])
    assert all(rank["stack"]["frames"][0]["file"].endswith("rank.py") for rank in run["ranks"])


@pytest.mark.parametrize(("causes", "expected"), [("crash", 75), ("hang", 1)])
def test_a_crash_that_ends_the_job_at_once_is_still_acted_on(jobs, monkeypatch, causes, expected):
    monkeypatch.chdir(jobs.folder)
    options = f"--stop-on={causes}", "--on-finding=cat > told", "--"
    job = jobs.command("-m", "trainstat", "run", *options, sys.executable, "-c", CRASH)
    assert job.end() == expected
    told = json.loads(Path("told").read_text())
    assert (told["reason"], "$(touch pwned)" in told["message"]) == ("program", True)
    assert not Path("pwned").exists()
    assert job.log.read_text().count("trainstat: crash (program) in python: Rank 0 raised") == 1


def test_a_command_that_hangs_is_killed_with_its_children(monkeypatch, tmp_path):
    monkeypatch.setattr(handler, "SECONDS", 1)
    said, fifo = [], tmp_path / "fifo"
    os.mkfifo(fifo)
    hook = handler.Handler(f"sleep 600 > {fifo} & wait", dict(os.environ), said.append)
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    hook.handle(Finding("job", None, "hang", None, 0, "x" * 2**20))  # more than a pipe holds
    hook.finish()
    assert said == ["trainstat: the command of --on-finding took too long, and was killed"]
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""
    os.close(reader)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--stop-on=hung"], "'hung' is none of crash, hang"),
        (["--stop-after=5"], "needs --stop-on"),
        (["--stop-on=hang", "--stop-after=nan"], "use a number"),
    ],
)
def test_bad_options(jobs, options, cause):
    job = jobs.command("-m", "trainstat", "run", *options, "--", "true")
    assert (job.end(), cause in job.log.read_text()) == (2, True)


@pytest.mark.full
@pytest.mark.parametrize(("then", "expected"), [("sleep 600", 75), ("$0 -c '{}'", 0)])
def test_a_crash_stops_a_job_unless_it_has_started_again(jobs, tmp_path, then, expected):
    again = "import time, trainstat; trainstat.start(); trainstat.step(1); time.sleep(15)"
    script = f'$0 -c "$1" || {then.format(again)}'
    options = "--stop-on=crash", f"--stop-after={0 if expected else 10}"
    options += f"--on-finding=cat >> {tmp_path}/told", "--"
    job = jobs.command(
        "-m", "trainstat", "run", *options, "sh", "-c", script, sys.executable, CRASH
    )
    assert job.end() == expected
    assert json.loads((tmp_path / "told").read_text())["cause"] == "crash"


@pytest.mark.full
def test_a_job_that_was_asked_to_end_is_left_to_end(jobs):
    code = (
        "import signal, time, trainstat; signal.signal(signal.SIGTERM, print); trainstat.start()\n"
    )
    code += "print(flush=True); input(); trainstat.log({'loss': float('nan')}); time.sleep(15)"
    options = "--stop-on=nonfinite", "--stop-after=0", "--"
    job = jobs.command("-m", "trainstat", "run", *options, sys.executable, "-c", code)
    job.process.stdout.readline()
    job.process.terminate()
    job.send("")
    assert (job.end(), "NaN or infinity in" in job.log.read_text()) == (0, True)
