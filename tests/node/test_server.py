"""Who has the port: the on-demand process, a thread, an operator's server or another program."""

import itertools
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

import trainstat
from tests.support import get, wait_for
from tests.support.examples import GC
from tests.support.jobs import node_directory, on_demand_server, on_demand_servers, remains
from tests.support.receivers import HttpReceiver, points
from tests.support.scrape import scrape
from trainstat.node import daemon, signature
from trainstat.node.locks import Lock
from trainstat.node.server import NodeServer
from trainstat.runtime import config


def serve(jobs, *arguments, **environment):
    server = jobs.command("-m", "trainstat", "serve", *arguments, **environment)
    wait_for(lambda: "metrics at" in server.log.read_text() or server.process.poll() is not None)
    return server


def test_the_on_demand_server_has_nothing_of_the_jobs(jobs, port, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"print(file=open({str(tmp_path / 'ran')!r}, 'a'))")
    job = jobs.rank(PYTHONPATH=tmp_path, SECRET="of the job")
    assert scrape(port).states() == {"0": "running"}
    process = Path("/proc", str(on_demand_server(port)))
    assert (tmp_path / "ran").read_text() == "\n"
    assert "of the job" not in (process / "environ").read_text()
    assert [os.readlink(process / "fd" / fd) for fd in "012"] == ["/dev/null"] * 3
    assert os.readlink(process / "cwd") == "/"
    assert job.run("try: os.wait()\nexcept ChildProcessError: result = 'none'") == "none"


def test_the_endpoint_stays_up_for_a_process_with_no_data_yet(jobs, port):
    idle = jobs.python(TRAINSTAT_LINGER=1)
    idle.run("trainstat.start()")
    server = on_demand_server(port)
    assert jobs.rank(1, TRAINSTAT_LINGER=1).end() == 0
    wait_for(lambda: "1" not in scrape(port).states())  # the idle one may be shown by now
    assert on_demand_server(port) == server
    idle.process.kill()
    wait_for(lambda: not remains(port))


def test_in_threads_the_ranks_take_turns_and_start_no_process(jobs, port):
    first = jobs.rank(0, TRAINSTAT_SERVE="thread")
    jobs.rank(1, TRAINSTAT_SERVE="thread")
    assert scrape(port).states() == {"0": "running", "1": "running"}
    assert first.end() == 0
    wait_for(lambda: scrape(port).states() == {"0": "finished", "1": "running"})
    assert on_demand_servers(port) == []


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "warnings"),
    [(sys, "frozen", True, 0), (sys, "executable", "/no/python", 1), (daemon, "_CODE", "1 / 0", 1)],
)
def test_a_thread_serves_when_no_process_can(
    monkeypatch, port, caplog, owner, attribute, value, warnings
):
    monkeypatch.setattr(owner, attribute, value, raising=False)
    trainstat.record(GC)
    trainstat.start()
    wait_for(lambda: scrape(port).states() == {"0": "running"})
    assert on_demand_servers(port) == []
    assert ["a thread serves" in message for message in caplog.messages] == [True] * warnings


def test_a_server_that_is_killed_as_it_starts_is_started_again(monkeypatch, port, caplog):
    code, launch = daemon._CODE, daemon.launch
    codes = itertools.cycle(["import os; os.kill(os.getpid(), 9)", code])

    def every_other_is_killed(*arguments):
        monkeypatch.setattr(daemon, "_CODE", next(codes))
        return launch(*arguments)

    monkeypatch.setattr(daemon, "launch", every_other_is_killed)
    trainstat.record(GC)
    trainstat.start()
    for _ in range(3):
        server = on_demand_server(port)
        wait_for(lambda: scrape(port).states() == {"0": "running"})
        os.kill(server, signal.SIGKILL)
        wait_for(lambda server=server: server not in on_demand_servers(port))
    assert not any("a thread serves" in message for message in caplog.messages)


def test_an_operators_server_takes_over_and_hands_back(jobs, port):
    rank = jobs.rank()
    on_demand_server(port)
    server = serve(jobs, "--linger", "0")
    assert scrape(port).states() == {"0": "running"}
    wait_for(lambda: not on_demand_servers(port))

    assert jobs.rank(1).end() == 0
    wait_for(lambda: scrape(port).states() == {"0": "running"})  # after the server's linger time
    # A file that it has yet to delete would linger under the next server.
    wait_for(lambda: len(list(node_directory(port).glob("*.json"))) == 1)
    second = serve(jobs)
    assert second.end() == 1
    assert "already serves" in second.log.read_text()

    server.process.terminate()
    assert server.process.wait(20) == 0
    wait_for(lambda: scrape(port).states() == {"0": "running"})
    assert rank.warnings() == []


def test_an_operators_server_on_all_addresses_serves_ranks_with_default_settings(jobs, port):
    # Loopback has many addresses, so this one stands in for a node's public address.
    serve(jobs, "--host", "127.0.0.2")
    rank = jobs.rank()
    assert b"trainstat_gc_cycles_total" in get(f"http://127.0.0.2:{port}/metrics")
    assert (rank.end(), rank.log.read_text(), on_demand_servers(port)) == (0, "", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port", "0"], "cannot be 0"),
        (["--linger", "-1"], "0 or more"),
        (["--token=x"], "No such"),
    ],
)
def test_serve_refuses_bad_options_in_a_line(jobs, arguments, message):
    server = serve(jobs, *arguments)
    assert server.end() == 2
    assert message in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.full
def test_with_another_program_on_the_port_training_goes_on_with_one_warning(jobs, port):
    with socket.create_server(("127.0.0.1", port)), HttpReceiver() as receiver:
        short, long = jobs.rank(0), jobs.rank(1, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
        assert short.end() == 0
        wait_for(long.warnings)
        assert long.run("result = exporter.flush(20)") is False
        wait_for(lambda: points(receiver.requests, "trainstat_gc_cycles_total"))
        operator = serve(jobs)
        assert operator.end() == 1
    wait_for(lambda: scrape(port).value("exporter_errors_total", rank="1", kind="serve"))
    for job in (short, long, operator):
        assert ["set TRAINSTAT_PORT" in warning for warning in job.warnings()] == [True]


def test_a_rank_whose_directory_the_server_does_not_read_is_warned(jobs, tmp_path):
    jobs.rank(0)
    elsewhere = jobs.rank(1, TRAINSTAT_DIR=tmp_path)
    assert "another TRAINSTAT_DIR" in wait_for(elsewhere.warnings)[0]


def test_a_rank_that_wanted_a_token_is_warned_when_the_server_has_none(jobs):
    jobs.rank(0)
    (warning,) = jobs.rank(1, TRAINSTAT_TOKEN="sesame").warnings()
    assert "without a token" in warning
    assert "sesame" not in warning


def lost_token(job):
    return ["with a token, and is now served" in warning for warning in job.warnings()]


@pytest.mark.full
def test_an_operator_is_warned_of_taking_over_from_a_server_with_a_token(jobs, port):
    jobs.rank(TRAINSTAT_TOKEN="sesame")
    assert lost_token(serve(jobs)) == [True]


def test_an_operator_is_warned_even_if_the_stand_in_leaves_at_once(monkeypatch, jobs, port, caplog):
    jobs.rank(TRAINSTAT_TOKEN="sesame")
    stand_in, hold = on_demand_server(port), Lock.hold

    def hold_and_see_it_leave(lock):
        held = hold(lock)
        wait_for(lambda: stand_in not in on_demand_servers(port))
        return held

    monkeypatch.setattr(Lock, "hold", hold_and_see_it_leave)
    NodeServer.for_operator(config.endpoint()).run(until=lambda: True)
    assert ["with a token, and is now served" in message for message in caplog.messages] == [True]


def answer(port):
    """The HTTP status that a client without the token gets, or None from a closed port."""
    try:
        get(f"http://127.0.0.1:{port}/metrics")
    except OSError as error:
        return getattr(error, "code", None)
    return 200


def keeps_closed(rank):
    return ["stays closed. Start `trainstat serve`" in line for line in wait_for(rank.warnings)]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["terminate", "kill"])
@pytest.mark.parametrize("rank_is_first", [False, True])
def test_the_port_stays_closed_when_a_server_with_a_token_stops(jobs, port, ending, rank_is_first):
    early = jobs.rank() if rank_is_first else None
    server = serve(jobs, TRAINSTAT_TOKEN="sesame")
    rank = early or jobs.rank()
    assert (answer(port), rank.warnings()) == (401, [])
    getattr(server.process, ending)()
    assert keeps_closed(rank) == [True]
    assert keeps_closed(jobs.rank(run="later")) == [True]  # or it would show the first job too
    assert answer(port) is None


@pytest.mark.full
def test_serve_opens_a_closed_port_with_or_without_the_token(jobs, port):
    server, rank = serve(jobs, TRAINSTAT_TOKEN="sesame"), jobs.rank()
    server.process.terminate()
    assert keeps_closed(rank) == [True]
    server = serve(jobs, TRAINSTAT_TOKEN="sesame")
    assert b"gc_cycles" in get(
        f"http://127.0.0.1:{port}/metrics", {"Authorization": "Bearer sesame"}
    )
    server.process.terminate()
    server.process.wait(20)

    server = serve(jobs)
    assert (answer(port), lost_token(server)) == (200, [True])
    wait_for(lambda: lost_token(rank) == [False, True])
    server.process.terminate()
    on_demand_server(port)  # the rank serves again


@pytest.mark.full
def test_a_rank_with_the_token_keeps_the_port_locked_for_one_without(jobs, port):
    server = serve(jobs, TRAINSTAT_TOKEN="sesame")
    jobs.rank(run="without")
    jobs.rank(run="with", TRAINSTAT_TOKEN="sesame")
    server.process.terminate()
    server.process.wait(20)
    assert wait_for(lambda: answer(port)) == 401


@pytest.mark.full
def test_a_deleted_directory_does_not_open_the_port(jobs, port):
    server, rank = serve(jobs, TRAINSTAT_TOKEN="sesame"), jobs.rank()
    server.process.terminate()
    assert keeps_closed(rank) == [True]
    node_directory(port).rename(node_directory(port).with_name("gone"))
    wait_for((node_directory(port) / "protected.lock").exists)
    assert (rank.run("result = exporter.flush(20)"), answer(port)) == (False, None)


@pytest.mark.full
def test_once_the_protected_jobs_have_ended_the_next_serves_with_a_warning(jobs, port):
    server, rank = serve(jobs, TRAINSTAT_TOKEN="sesame"), jobs.rank()
    server.process.terminate()
    assert keeps_closed(rank) == [True]
    rank.process.kill()
    rank.process.wait(20)
    assert (lost_token(jobs.rank()), answer(port)) == ([True], 200)


@pytest.mark.parametrize(
    ("earlier", "current", "warns"),
    [
        ("https://a:1 with a token", "http://a:1 with a token", True),
        ("http://a:1 with a token", "http://b:1 without a token", True),
        ("http://a:1 with a token", "http://b:1 with a token", False),
        ("http://a:1 without a token", "https://a:1 with a token", False),
        ("", "http://a:1 without a token", False),
    ],
)
def test_only_a_loss_of_protection_is_warned_of(earlier, current, warns):
    assert bool(signature.downgrade(earlier, current)) is warns
