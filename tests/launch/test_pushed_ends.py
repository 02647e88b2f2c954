"""Under `trainstat run`, a job that only pushes says how each of its ranks ended."""

import os
import sys
from pathlib import Path

import pytest

from tests.outputs.test_otlp_delta import SNAPSHOT
from tests.support import wait_for
from tests.support.receivers import HttpReceiver, each_point, points, reply, stored
from tests.support.scrape import scrape
from trainstat.model.identity import Process
from trainstat.outputs import otlp_config, otlp_handover, otlp_ranks
from trainstat.store.faults import Faults

RANK = """
import atexit, os, sys, trainstat
from trainstat import lifetime
lifetime.CLOSE_SECONDS = 60
if os.environ.get("RANK") == "5":
    atexit.register(os.kill, os.getpid(), 9)  # after its last push
exporter = trainstat.start(otlp_endpoint=os.environ.get("URL"))
trainstat.record(trainstat.GcStats(freed_bytes=7))
while not exporter.flush(60): pass
print(flush=True); input(); exec(sys.argv[1])
"""
# Ranks are left unreaped, since older kernels then forget the status.
LAUNCHER = """
import os, subprocess, sys
ranks = []
for rank, code in enumerate(sys.argv[2:]):
    own = {"RANK": str(rank), "OTEL_RESOURCE_ATTRIBUTES": f"team={rank}"}
    command = [sys.executable, "-c", sys.argv[1], code]
    ranks.append(subprocess.Popen(command, env=os.environ | own, stdin=subprocess.PIPE))
input()
for rank in ranks:
    rank.stdin.write(b"\\n"); rank.stdin.flush()
input()
"""
RUN = "from trainstat import cli, lifetime; lifetime.CLOSE_SECONDS = 60; cli.main()"
ENDS = {
    "os.kill(os.getpid(), 9)": ("died", "signal", "SIGKILL"),
    "os.kill(os.getpid(), 15)": ("died", "stopped", "SIGTERM"),
    "os._exit(3)": ("died", "exit_status", "3"),
    "os._exit(0)": ("finished", "completed", ""),
    "raise SystemExit(4)": ("died", "exit_status", "4"),
    "'killed in its last moment'": ("died", "signal", "SIGKILL"),
    "raise KeyError": ("died", "exception", "KeyError"),
    "pass": ("finished", "completed", ""),
}


def run(jobs, *arguments, options=(), **environment):
    command = ["-c", RUN, "run", "--run", "job", *options, "--", sys.executable, "-c", *arguments]
    return jobs.command(*command, OTEL_EXPORTER_OTLP_TIMEOUT=0, **environment)


def endings(series):
    """By rank: its state, and the reason and detail of each ending that is shown."""
    found = {}
    for metric, keys in (("state", ["state"]), ("exit_info", ["reason", "detail"])):
        for (name, labels), value in series.items():
            if name == f"trainstat_rank_{metric}" and value:
                own = dict(labels)
                found[own["rank"]] = (*found.get(own["rank"], ()), *map(own.get, keys))
    return found


def wait_until_watched(folder):
    """`run` has read the ranks' files, since it has taken a note that was left after them."""
    (own,) = Path(folder).glob("trainstat-run-*.ranks")
    for _ in range(2):
        (own / "mark.push-1").write_text("")
        wait_for(lambda: not [*own.glob("*.push-1")])


@pytest.mark.full
@pytest.mark.parametrize(("serve", "preference"), [("off", "delta"), ("process", "cumulative")])
def test_each_ranks_end_is_pushed_while_the_job_goes_on(jobs, port, tmp_path, serve, preference):
    expected = {str(rank): end for rank, end in enumerate(ENDS.values())}
    with HttpReceiver() as receiver:
        job = run(
            jobs,
            *(LAUNCHER, RANK, *ENDS),
            URL=receiver.url,
            TMPDIR=tmp_path,
            TRAINSTAT_SERVE=serve,
            OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=preference,
        )
        assert [job.process.stdout.readline() for _ in ENDS] == ["\n"] * len(ENDS)
        wait_until_watched(tmp_path)
        if serve != "off":
            wait_for(lambda: scrape(port).states().keys() == expected.keys())
        job.send("")
        wait_for(lambda: endings(stored(receiver.requests)) == expected, timeout=60)
        if serve != "off":
            wait_for(lambda: endings(scrape(port).series) == expected)
        job.send("")
        assert job.end() == 0
    kept = stored(receiver.requests)
    assert endings(kept) == expected
    assert [v for (name, _), v in kept.items() if "freed_bytes" in name] == [7] * len(ENDS)
    owners = (each for request in receiver.requests for each in request.resource_metrics)
    resources = {tuple(a.value.string_value for a in each.resource.attributes) for each in owners}
    assert resources == {("trainstat", f"job/{rank}", rank) for rank in expected}
    said = [labels for m, _, _, labels in each_point(receiver.requests) if "exit_info" in m.name]
    assert "unknown" not in {labels["reason"] for labels in said}
    assert sum(labels["rank"] == "7" for labels in said) == 1  # what it said itself is not repeated


def test_the_commands_own_end_is_pushed_before_run_ends(jobs, tmp_path):
    with HttpReceiver() as receiver:
        job = run(
            jobs,
            *(RANK, "os.kill(os.getpid(), 9)"),
            options=["--quiet"],
            TMPDIR=tmp_path,
            TRAINSTAT_SERVE="off",
            OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url,
            OTEL_EXPORTER_OTLP_HEADERS="key=secret",
        )
        job.process.stdout.readline()
        wait_until_watched(tmp_path)
        wait_for(lambda: not any(b"secret" in f.read_bytes() for f in tmp_path.glob("*/*.*")))
        job.send("")
        assert job.end() == -9
    assert endings(stored(receiver.requests)) == {"0": ("died", "signal", "SIGKILL")}
    assert (receiver.last.headers["key"], job.warnings()) == ("secret", [])


def test_an_end_is_kept_for_a_busy_receiver_and_given_up_when_refused(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
    with HttpReceiver() as receiver:
        pusher = otlp_ranks.GaugePusher(otlp_config.target(receiver.url), Faults())
        receiver.script = iter([reply(400), reply(503)])
        for is_delivered in (False, True):
            pusher.add(SNAPSHOT, {}, [*SNAPSHOT.series()], [])
            assert [pusher.job(), pusher.job()] == [is_delivered, True]
    assert points(receiver.requests, "trainstat_rank_info") == [1]
    assert "HTTP 400 (Bad Request). A rank that has ended may still" in caplog.text


def test_no_note_goes_into_another_users_folder(monkeypatch, tmp_path):
    (tmp_path / "run.ranks").mkdir()
    note = otlp_handover.Handover(Process(1, 1, ""), otlp_config.target("http://a"), {}, None)
    assert otlp_handover.leave(path := str(tmp_path / "run"), note)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("*/*")] == [0o600]
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert (otlp_handover.leave(path, note), otlp_handover.take(path)) == (False, [])
    assert [otlp_handover.take(path), otlp_handover.take(path)] == [[note], []]
