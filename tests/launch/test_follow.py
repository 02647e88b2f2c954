import os

import pytest

from tests.support import wait_for
from tests.support.scrape import scrape
from tests.text.samples import GC, GC_PRETTY, TRAINSTAT, pool
from trainstat.launch.follow import Tail


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "fit.log"


@pytest.fixture
def news(log):
    """Everything that the log's tail has to say now."""
    tail = Tail(str(log))
    yield lambda: list(iter(tail.read, b""))
    tail.close()


def test_a_renamed_file_is_read_until_its_writer_moves_on(log, news):
    append(log, "a")
    assert news() == [b"a"]
    old = log.rename(f"{log}.1")
    assert news() == []
    log.touch()
    append(old, "b")
    assert news() == [b"b"]
    append(old, "c")
    append(log, "a")
    assert news() == [b"c", "rotated", b"a"]


@pytest.mark.parametrize("new", [b"x", b"same", b"longer than before"])
def test_truncation_is_seen_even_if_the_file_has_grown_again(log, news, new):
    log.write_bytes(b"four")
    news()
    log.write_bytes(new)
    assert news() == ["truncated", new]


@pytest.mark.parametrize("lines", [1, 20, 9000])
@pytest.mark.parametrize("how", ["in place", "deleted first", "renamed over"])
def test_a_longer_copy_is_read_from_where_the_original_was(log, news, clock, lines, how):
    log.write_bytes(whole := b"a line like all the other lines\n" * lines)
    news()
    for more in (b"more\n", b"", b"and more\n"):
        whole += more
        if how == "deleted first":
            log.unlink()
        copy = log.with_suffix(".part") if how == "renamed over" else log
        with open(copy, "wb", buffering=0) as file:
            for start in range(0, len(whole), step := len(whole) // 4):
                clock.now += 4
                seen = news()
                assert more.startswith(b"".join(seen))
                more = more.removeprefix(b"".join(seen))
                file.write(whole[start : start + step])
        copy.replace(log)
        assert b"".join(news()) == more


def test_a_copy_may_take_any_time_to_begin(log, news, clock):
    log.write_bytes(b"old")
    news()
    log.write_bytes(b"")
    for _ in range(2):
        assert news() == []
        clock.now += 3600
    log.write_bytes(b"old, new")
    assert news() == [b", new"]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_new_log_with_the_same_banner_is_read_as_soon_as_it_differs(log, news, replaced):
    log.write_bytes((banner := b"banner\n" * 999) + b"first run\n" * 99)
    news()
    if replaced:
        log.unlink()
    log.write_bytes(banner)
    assert news() == []
    append(log, "second")
    assert news() == ["rotated" if replaced else "truncated", banner + b"second"]


@pytest.mark.parametrize(("lines", "seconds"), [(2, 5), (500, 20)])
def test_lines_that_only_repeat_the_old_start_are_new_once_they_stand_still(
    log, news, clock, lines, seconds
):
    log.write_bytes(b"same\n" * 999)
    news()
    log.write_bytes(b"same\n" * lines)
    assert news() == []
    clock.now += seconds - 1
    assert news() == []
    clock.now += 1
    assert news() == ["truncated", b"same\n" * lines]


def test_a_named_pipe_is_read_from_one_writer_after_another(log, news):
    os.mkfifo(log)
    for text in ("a", "b"):
        assert news() == []
        append(log, text)
        assert news() == [text.encode()]


def test_serve_follows_a_log_through_its_life_and_a_restart(spawn, port, log):
    def shows(cycles):
        wait_for(lambda: (scrape(port).value("gc_cycles_total", run="fit") or 0) >= cycles)
        assert scrape(port).value("gc_cycles_total") == cycles
        assert scrape(port).value("exporter_errors_total", kind="parse") == 0

    command = [*TRAINSTAT, "serve", "--follow", log, "--follow", f"{log.parent}/./{log.name}"]
    server = spawn(command)
    wait_for(lambda: scrape(port))
    append(log, f"{GC}\n{GC_PRETTY[:33]}")
    shows(1)
    log.rename(f"{log}.1")
    append(log, f"{GC_PRETTY[33:]}\n{GC}\n")
    shows(3)
    log.write_text(f"again {GC}\n{GC}\n")
    shows(5)
    server.terminate()
    assert server.wait(60) == 0

    spawn(command)
    wait_for(lambda: scrape(port).states() == {"0": "running"})
    shows(2)


def test_each_input_is_a_rank_and_stdin_finishes_at_its_end(spawn, port, log):
    append(log, pool(5) + "\n")
    options = ["--follow", log, "--follow", "-", "--run", "old", "--rank-offset", "4"]
    server = spawn([*TRAINSTAT, "serve", *options])
    server.stdin.write(pool(9).encode())
    server.stdin.close()
    wait_for(lambda: scrape(port).states(run="old") == {"4": "running", "5": "finished"})
    assert scrape(port).by("rank", "pool_hits_total") == {"4": 5, "5": 9}


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--run", "a"], b"need --follow"), (["--follow", "."], b"is a directory")],
)
def test_a_mistake_in_the_options_is_named(spawn, options, message):
    server = spawn([*TRAINSTAT, "serve", *options])
    assert message in server.communicate(timeout=60)[1]
    assert server.returncode == 2
