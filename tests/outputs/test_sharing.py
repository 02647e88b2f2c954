"""Scrapes that arrive together."""

import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import get, wait_for
from trainstat.outputs import http
from trainstat.outputs.sharing import Shared
from trainstat.runtime import config


@pytest.fixture
def slow():
    """A server whose renders give their own number, once the test has set `go`."""
    state = SimpleNamespace(go=threading.Event(), renders=[], waiting=[])

    def render(accept):
        state.renders.append(accept)
        number = len(state.renders)
        state.go.wait(60)
        return str(number).encode(), accept

    class Counted(dict):
        def setdefault(self, key, value):
            result = super().setdefault(key, value)
            state.waiting.append(key)
            return result

    endpoint = config.endpoint(port=0)
    server = http.HttpServer(http.listen(endpoint), endpoint, {"/metrics": render})
    server.shared["/metrics"]._next = Counted()
    with ThreadPoolExecutor(200) as pool:
        url = f"http://127.0.0.1:{server.port}/metrics"
        state.scrape = lambda **headers: pool.submit(get, url, headers, 60)
        state.port = server.port
        state.first = state.scrape()
        wait_for(lambda: state.renders)
        yield state
        state.go.set()
    server.close()


def test_scrapes_that_arrive_during_a_render_share_the_next(slow):
    scrapes = [slow.scrape(Accept=f"text/plain;q=0.{number}") for number in range(50)]
    wait_for(lambda: len(slow.waiting) == 51)
    slow.go.set()
    assert slow.first.result() == b"1"
    assert {scrape.result() for scrape in scrapes} == {b"2"}
    assert slow.scrape().result() == b"3"


def test_clients_that_gave_up_cost_one_render(slow):
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", slow.port)) as client:
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
    last = slow.scrape()
    wait_for(lambda: len(slow.waiting) == 22)
    slow.go.set()
    assert last.result() == b"2"


def test_each_gets_the_format_that_it_asked_for(slow):
    zipped = slow.scrape(**{"Accept-Encoding": "gzip"})
    others = [slow.scrape(), slow.scrape(Accept="application/openmetrics-text;version=1.0.0")]
    wait_for(lambda: len(slow.waiting) == 4)
    slow.go.set()
    bodies = {gzip.decompress(zipped.result()), *(scrape.result() for scrape in others)}
    assert bodies == {b"2", b"3", b"4"}


def test_scrapes_beyond_the_limit_wait_their_turn(monkeypatch, slow):
    monkeypatch.setattr(http, "_GRACE_SECONDS", 60)
    monkeypatch.setattr(http, "IDLE_SECONDS", 60)
    scrapes = [slow.scrape() for _ in range(2 * http.MAX_CONNECTIONS)]
    wait_for(lambda: len(slow.waiting) >= http.MAX_CONNECTIONS)
    slow.go.set()
    assert all(int(scrape.result()) > 1 for scrape in scrapes)


def test_a_failure_is_not_kept():
    shared = Shared()
    with pytest.raises(ZeroDivisionError):
        shared.get("key", lambda: 1 / 0)
    assert shared.get("key", lambda: 1) == 1
