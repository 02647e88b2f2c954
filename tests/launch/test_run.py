import fcntl
import os
import random
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest

from tests.support import wait_for
from tests.support.scrape import scrape
from tests.support.servers import victoria_metrics
from tests.text.samples import GC, GC_PRETTY, TRAINSTAT, pool

RUN = [*TRAINSTAT, "run"]

# Prints the name of each signal that it gets, and ends at SIGUSR2.
LISTENER = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
os.write(1, b"ready %dx%d\\n" % tuple(os.get_terminal_size() if os.isatty(1) else (0, 0)))
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    os.write(1, number.name.encode() + b"\\n")
"""


def sh(script, *options):
    return [*RUN, *options, "--", "sh", "-c", script]


def finish(process, data=None):
    out, err = process.communicate(data, timeout=120)
    return process.returncode, out, err


def test_bytes_pass_through_both_streams_and_nothing_is_added(spawn, tmp_path):
    data = random.Random(0).randbytes(3 << 20)
    process = spawn(sh("tee copy; cat copy >&2"), cwd=tmp_path)
    assert finish(process, data) == (0, data, data)


def test_output_passes_at_once_and_is_exported_while_the_program_runs(spawn, port):
    process = spawn([*RUN, "--run", "live", "cat"], bufsize=0)
    process.stdin.write(b"no newline")
    assert process.stdout.read(99) == b"no newline"
    process.stdin.write(f"\n{GC}\n".encode())
    wait_for(lambda: scrape(port).value("gc_cycles_total", run="live") == 1)
    assert scrape(port).states() == {"0": "running"}
    assert finish(process) == (0, f"\n{GC}\n".encode(), b"")
    wait_for(lambda: scrape(port).states() == {"0": "finished"})


def test_both_streams_are_read_and_a_last_line_needs_no_newline(spawn, port):
    finish(spawn(sh(f"echo '{GC_PRETTY}' >&2; printf '{GC}'")))
    wait_for(lambda: scrape(port).value("gc_cycles_total", run="sh") == 2)


def test_joined_streams_keep_their_order(spawn):
    process = spawn(
        sh("for n in $(seq 200); do echo a; echo b >&2; done"), stderr=subprocess.STDOUT
    )
    assert finish(process)[1] == b"a\nb\n" * 200


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -KILL $$", -9), ("kill -INT $$", -2)]
)
def test_a_failure_is_passed_on_and_marks_the_rank_as_died(spawn, port, script, status):
    assert finish(spawn(sh(script))) == (status, b"", b"")
    wait_for(lambda: scrape(port).states() == {"0": "died"})


@pytest.mark.parametrize("disabled", ["0", "1"])
@pytest.mark.parametrize(("program", "status"), [("./absent", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_run_ends_as_in_a_shell(
    spawn, monkeypatch, disabled, program, status
):
    monkeypatch.setenv("TRAINSTAT_DISABLED", disabled)
    found, _, err = finish(spawn([*RUN, program]))
    assert found == status
    assert err.startswith(f"trainstat: cannot run '{program}': ".encode())


def test_disabled_it_becomes_the_command(spawn, monkeypatch):
    monkeypatch.setenv("TRAINSTAT_DISABLED", "1")
    process = spawn(sh("echo $$; yes | head -n 1"))
    assert finish(process) == (0, f"{process.pid}\ny\n".encode(), b"")


def test_a_bad_setting_stops_it_before_the_program_starts(spawn):
    status, out, err = finish(spawn(sh("echo started", "--port", "99999")))
    assert (status, out) == (2, b"")
    assert b"port=99999 is not usable" in err


def test_prefixes_become_ranks_from_the_offset(spawn, port):
    script = f"echo '[default1]:{pool(5)}'; echo '[default2]:{pool(7)}'; exit 1"
    finish(spawn(sh(script, "--rank-offset", "8")))
    wait_for(lambda: scrape(port).states() == {"9": "died", "10": "died"})
    assert scrape(port).by("rank", "pool_hits_total") == {"9": 5, "10": 7}


def test_a_bad_record_is_counted_and_named(spawn, port):
    _, _, err = finish(spawn(sh(f"echo '{GC}'; echo '{GC[:30]}'")))
    assert err == b"trainstat: stdout, line 2: skipped GcStats: the line ends inside it\n"
    wait_for(lambda: scrape(port).value("exporter_errors_total", kind="parse") == 1)


@pytest.mark.full
def test_it_pushes_otlp(spawn, monkeypatch, tmp_path):
    with victoria_metrics(tmp_path) as database:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", database.otlp_endpoint)
        monkeypatch.setenv("TRAINSTAT_SERVE", "off")
        assert finish(spawn(sh(f"echo '3: {GC}'")))[::2] == (0, b"")
        wait_for(lambda: database.value('trainstat_gc_freed_bytes_total{rank="3"}') == 4096)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_whether_sent_to_us_or_to_the_group(spawn, send):
    process = spawn([*RUN, sys.executable, "-c", LISTENER], bufsize=0)
    process.stdout.readline()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT):
        send(process.pid, number)
        assert process.stdout.readline().decode() == f"{number.name}\n"
    process.send_signal(signal.SIGUSR2)
    assert finish(process) == (0, b"", b"")


def test_a_signal_that_was_ignored_stays_ignored(spawn):
    command = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh", *sh("kill -HUP $$; echo alive")]
    assert finish(spawn(command)) == (0, b"alive\n", b"")


def test_on_a_terminal_the_program_has_one_too_and_gets_ctrl_c_once(spawn):
    keyboard, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 30, 111, 0, 0))
    process = spawn(
        [*RUN, sys.executable, "-c", LISTENER],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 999))
        return text in screen

    wait_for(lambda: shows(b"ready 111x30\r\n"))
    os.write(keyboard, b"\x03")
    wait_for(lambda: shows(b"SIGINT\r\n"))
    process.send_signal(signal.SIGUSR1)  # passed on after any copy of the first would have been
    wait_for(lambda: shows(b"SIGUSR1\r\n"))
    process.send_signal(signal.SIGUSR2)
    assert (process.wait(60), screen.count(b"SIGINT")) == (0, 1)
    os.close(keyboard)
    os.close(terminal)


def test_a_reader_that_leaves_ends_the_program_as_it_would_have(spawn):
    process = spawn([*RUN, "yes"])
    process.stdout.read(10)
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (-signal.SIGPIPE, b"")


def test_a_closed_stdout_is_no_obstacle(spawn, port):
    assert finish(spawn(["sh", "-c", 'exec "$@" >&-', "sh", *sh(f"echo '{GC}'")]))[0] == 0
    wait_for(lambda: scrape(port).value("gc_cycles_total") == 1)


def test_what_the_program_leaves_running_neither_holds_us_nor_loses_output(spawn):
    process = spawn(sh("exec 3<&0; (read line <&3; echo $line) & echo early"))
    assert process.wait(60) == 0
    assert finish(process, b"late\n") == (0, b"early\nlate\n", b"")


@pytest.mark.parametrize(
    ("fault", "message"), [("1 / 0", b"ZeroDivisionError"), ("time.sleep(999)", b"fell behind")]
)
@pytest.mark.full
def test_a_parser_that_fails_or_hangs_does_not_stop_the_output(spawn, fault, message):
    broken = (
        "import time; from trainstat.cli import main; from trainstat.text.parser import Parser; "
        f"Parser.feed = lambda *_: {fault}; main()"
    )
    data = b"line\n" * 5_000_000
    status, out, err = finish(spawn([sys.executable, "-c", broken, "run", "cat"]), data)
    assert (status, out == data) == (0, True)
    assert message in err


@pytest.mark.parametrize(("program", "run"), [("fit", "fit"), ("cargo", "project")])
def test_the_run_is_named_for_the_program_or_cargos_project(spawn, port, tmp_path, program, run):
    (project := tmp_path / "project").mkdir()
    (tmp_path / program).write_text(f"#!/bin/sh\necho '{GC}'\n")
    (tmp_path / program).chmod(0o755)
    assert finish(spawn([*RUN, "--", tmp_path / program], cwd=project))[0] == 0
    assert scrape(port).by("run", "gc_cycles_total") == {run: 1}
