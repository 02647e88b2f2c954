import base64
import gzip
import http.client
import socket
import ssl
from contextlib import ExitStack, closing

import pytest
import trustme

import trainstat
from tests.support.examples import GC
from tests.support.jobs import on_demand_server
from tests.support.scrape import Scrape, scrape
from trainstat.outputs.http import MAX_CONNECTIONS


def request(port, path="/metrics", method="GET", host="127.0.0.1", tls=None, **headers):
    if tls:
        connection = http.client.HTTPSConnection(host, port, timeout=20, context=tls)
    else:
        connection = http.client.HTTPConnection(host, port, timeout=20)
    with closing(connection):
        connection.request(
            method, path, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def serve(**settings):
    trainstat.record(GC)
    exporter = trainstat.start(**settings)
    assert exporter.flush(20)
    return exporter.port


@pytest.fixture
def tls(tmp_path):
    """A server's settings, and a client context that trusts it."""
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}, client


def test_the_format_is_negotiated():
    port = serve(port=0)
    _, headers, body = request(port)
    assert headers["Content-Type"].startswith("text/plain")
    assert not body.endswith(b"# EOF\n")
    accept = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"
    _, headers, body = request(port, Accept=accept, Accept_Encoding="gzip")
    assert headers["Content-Type"].startswith("application/openmetrics-text")
    assert headers["Content-Encoding"] == "gzip"
    assert gzip.decompress(body).endswith(b"# EOF\n")


def test_routes():
    port = serve(port=0)
    statuses = [request(port, path)[0] for path in ("/", "/healthz", "/metrics?x=1", "/other")]
    assert statuses == [200, 200, 200, 404]
    assert request(port, method="HEAD")[::2] == (200, b"")
    assert request(port, method="POST")[0] == 501


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_ipv6(host):
    assert b"trainstat_gc_cycles_total" in request(serve(host=host), host="::1")[2]


def test_the_default_is_this_address_only(port):
    serve()
    with pytest.raises(ConnectionRefusedError):
        request(port, host="127.0.0.2")


def test_tls_and_token_reach_the_on_demand_server_but_not_its_command_line(monkeypatch, tls):
    monkeypatch.setenv("TRAINSTAT_TOKEN", "sesame")
    settings, client = tls
    port = serve(**settings)

    def status(path, authorization=""):
        return request(port, path, tls=client, Authorization=authorization)[0]

    for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic !", "Basic sesame"):
        assert status("/metrics", wrong) == status("/", wrong) == 401
    assert status("/metrics", "Bearer sesame") == status("/healthz") == 200
    assert status("/", "Basic " + base64.b64encode(b"anyone:sesame").decode()) == 200
    with pytest.raises((OSError, http.client.HTTPException)):
        request(port)
    with open(f"/proc/{on_demand_server(port)}/cmdline") as command_line:
        assert "sesame" not in command_line.read()


def test_a_large_scrape_arrives_whole_over_tls(tls):
    for number in range(300):
        trainstat.record(GC, name=f"heap{number}")
    body = request(serve(port=0, **tls[0]), tls=tls[1])[2]
    assert len(body) > 2**17
    assert len(Scrape(body.decode()).select("gc_cycles_total")) == 301


@pytest.mark.parametrize("secure", [False, True])
def test_idle_and_slow_clients_cannot_starve_a_scrape(tls, secure, capfd):
    port = serve(port=0, **(tls[0] if secure else {}))
    capfd.readouterr()
    with ExitStack() as stack:
        for index in range(3 * MAX_CONNECTIONS):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET /metr"[: index % 2 * 9])
        assert request(port, tls=secure and tls[1])[0] == 200
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("garbage", "status"),
    [(b"\x00\xff\r\n", 400), (b"GET /" + b"a" * 65532, 414)],
    ids=["binary", "long"],
)
def test_garbage_is_refused_quietly(capfd, garbage, status):
    port = serve(port=0)
    capfd.readouterr()
    with socket.create_connection(("127.0.0.1", port)) as client, client.makefile("rb") as reply:
        client.sendall(garbage)
        answer = reply.read()
    assert b"Error code: %d" % status in answer
    assert b"trainstat_" not in answer
    assert scrape(port).value("gc_cycles_total") == 1
    assert capfd.readouterr().err == ""


def test_a_client_that_hangs_up_cannot_kill_a_job_that_restored_sigpipe(jobs):
    job = jobs.rank(TRAINSTAT_PORT=0)
    port = job.run("import signal as s; s.signal(s.SIGPIPE, s.SIG_DFL); result = exporter.port")
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert scrape(port).value("gc_cycles_total") == 1
    assert job.end() == 0
