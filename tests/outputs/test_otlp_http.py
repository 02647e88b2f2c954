"""What a receiver can answer over HTTP, and what is then delivered, returned and logged."""

import itertools
import json
import random
import ssl
import time
from email.utils import formatdate

import pytest
import requests
import trustme
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)

import trainstat
from tests.support import wait_for
from tests.support.examples import GC
from tests.support.receivers import HttpReceiver, hang, points, reply, trickle
from trainstat.outputs import otlp

FREED = "trainstat_gc_freed_bytes_total"
PROTOBUF = {"Content_Type": "application/x-protobuf"}
JSON = {"Content_Type": "application/json"}


def partial(rejected, message):
    fields = {"rejected_data_points": rejected, "error_message": message}
    body = ExportMetricsServiceResponse(partial_success=fields).SerializeToString()
    return reply(200, body, **PROTOBUF)


@pytest.fixture
def receiver():
    with HttpReceiver() as receiver:
        yield receiver


@pytest.fixture
def start(monkeypatch, receiver):
    """An exporter with one record, which pushes only when it is asked to."""
    monkeypatch.setattr(otlp, "_FIRST_PUSH_SECONDS", 999)
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "999000")
    started = []

    def start(script=(), url=receiver.url, **options):
        for option, value in options.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{option}", str(value))
        receiver.script = iter(script)
        started.append(trainstat.start(serve="off", otlp_endpoint=url))
        trainstat.record(GC)
        return started[-1]

    yield start
    for exporter in started:
        exporter.close()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (reply(301, Location="/new?key=secret"), "HTTP 301 (a redirect to /new)"),
        (reply(302, Location="/login"), "HTTP 302 (a redirect to /login)"),
        (reply(303, Location="/other"), "HTTP 303"),
        (reply(304), "HTTP 304"),
        (reply(307), "HTTP 307"),
        (reply(400, Status(message="too old").SerializeToString(), **PROTOBUF), "400 (too old)"),
        (reply(401, b'{"message": "no key"}', **JSON), "HTTP 401 (no key)"),
        (reply(403, b'["odd"]', **JSON), 'HTTP 403 (["odd"])'),
        (reply(404, b"<html>", Content_Type="text/html"), "HTTP 404 (Not Found)"),
        (reply(500, b"a\x1b\nb " * 99999, Retry_After="99"), "HTTP 500 (a b a b"),
        (reply(200, b"<html>", Content_Type="text/html"), "not from an OTLP receiver"),
        (reply(200, b"\xff", **PROTOBUF), "not from an OTLP receiver"),
        (partial(1, "too many series"), "rejected data points (1 of them: too many series)"),
        (reply(200, b'{"partialSuccess": {"rejectedDataPoints": "2"}}', **JSON), "(2 of them"),
    ],
)
def test_a_refusal_fails_the_push_without_a_retry(start, receiver, caplog, answer, words):
    exporter = start([answer, answer])
    assert [exporter.flush(30) for _ in range(3)] == [False, False, True]
    assert (len(receiver.times), points(receiver.requests, FREED)) == (3, [GC.freed_bytes])
    assert max(points(receiver.requests, "trainstat_exporter_errors_total")) == 2
    (message,) = caplog.messages
    assert words in message
    assert len(message) < 500


@pytest.mark.parametrize(
    "answer", [reply(202), reply(204), reply(200, b"OK"), reply(200, b"{}", **JSON), partial(0, "")]
)
def test_every_kind_of_success_is_one(start, receiver, caplog, answer):
    assert start([answer]).flush(30)
    assert (len(receiver.times), caplog.messages) == (1, [])


def test_advice_with_a_success_is_logged_once(start, caplog):
    exporter = start([partial(0, "use gzip")] * 2)
    assert [exporter.flush(30), exporter.flush(30)] == [True, True]
    (message,) = caplog.messages
    assert message.endswith("use gzip")


def test_each_cause_has_its_own_warning(start, caplog):
    exporter = start([reply(401), reply(413), reply(401)])
    assert not any(exporter.flush(30) for _ in range(3))
    assert ["HTTP 401" in message for message in caplog.messages] == [True, False]


@pytest.mark.parametrize("answer", [*map(reply, (429, 502, 503, 504)), lambda handler: None])
def test_a_passing_fault_is_retried_in_silence(start, receiver, caplog, answer):
    seed = random.getstate()
    assert start([answer], TIMEOUT=0).flush(30)
    assert (points(receiver.requests, FREED), caplog.messages) == ([GC.freed_bytes], [])
    assert not any(points(receiver.requests, "trainstat_exporter_errors_total"))
    assert random.getstate() == seed


def test_a_short_retry_after_is_waited_for(start, receiver):
    assert start([reply(429, Retry_After="1")], TIMEOUT=0).flush(30)
    assert receiver.times[1] - receiver.times[0] >= 1


@pytest.mark.parametrize("form", [str, lambda wait: formatdate(time.time() + wait, usegmt=True)])
def test_a_long_retry_after_holds_back_later_pushes_until_it_ends(
    start, receiver, caplog, monkeypatch, form
):
    exporter = start([reply(503, Retry_After=form(600))])
    assert [exporter.flush(30), exporter.flush(30)] == [False, False]
    monkeypatch.setattr(otlp, "monotonic", lambda: time.monotonic() + 500)
    assert (exporter.flush(30), len(receiver.times)) == (False, 1)
    monkeypatch.setattr(otlp, "monotonic", lambda: time.monotonic() + 601)
    assert exporter.flush(30)
    (message,) = caplog.messages
    assert "HTTP 503 (Service Unavailable). It asks for a pause of" in message


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "0", "Thu, 01 Jan 1970 00:00:00 GMT"])
def test_a_retry_after_that_asks_for_no_pause_gets_the_usual_one(start, receiver, value):
    assert start([reply(503, Retry_After=value)], TIMEOUT=0).flush(30)
    assert receiver.times[1] - receiver.times[0] >= 0.2


@pytest.mark.parametrize("answer", [hang, trickle])
def test_a_stalled_request_ends_at_the_timeout(start, receiver, caplog, answer):
    exporter = start([answer], TIMEOUT=300)
    assert not exporter.flush(30)
    assert "no answer in 0.3 s" in caplog.messages[0]
    wait_for(lambda: exporter.flush(30))
    assert points(receiver.requests, FREED)[-1] == GC.freed_bytes


def test_the_last_push_does_not_wait_behind_a_stalled_one(start, receiver):
    exporter = start([hang], TIMEOUT=0)
    exporter.flush(0)
    wait_for(lambda: receiver.times)
    trainstat.record(GC)
    exporter.close()
    assert wait_for(lambda: points(receiver.requests, FREED)) == [2 * GC.freed_bytes]


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_of_the_post_is_followed_with_keys_for_the_same_host_only(
    start, receiver, caplog, status
):
    with HttpReceiver() as other:
        script = [reply(status, Location="/new"), None, reply(status, Location=other.url)]
        exporter = start(script, HEADERS="api-key=secret")
        assert [exporter.flush(30), exporter.flush(30)] == [True, True]
        assert points(receiver.requests + other.requests, FREED) == [GC.freed_bytes] * 2
        assert (other.last.headers["api-key"], caplog.messages) == (None, [])
    receiver.script = iter([reply(status, Location="/new")])
    assert exporter.flush(30)
    assert (receiver.last.path, receiver.last.headers["api-key"]) == ("/new", "secret")


def test_a_redirect_loop_ends(start, caplog):
    assert not start(itertools.repeat(reply(308, Location="/loop"))).flush(30)
    assert "HTTP 308 (a redirect to /loop)" in caplog.messages[0]


@pytest.mark.parametrize("compression", ["none", "gzip", "deflate"])
def test_json(start, receiver, compression):
    assert start(PROTOCOL="http/json", COMPRESSION=compression).flush(30)
    assert (receiver.last.headers["Content-Encoding"] or "none") == compression
    metrics = json.loads(receiver.last.body)["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]
    (freed,) = (metric["sum"] for metric in metrics if metric["name"] == FREED)
    assert freed["aggregationTemporality"] == 2  # a number, as OTLP demands, and not its name
    assert freed["dataPoints"][0]["asDouble"] == GC.freed_bytes


def test_mutual_tls_which_no_redirect_can_turn_off(start, receiver, caplog, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("client")
    pems = authority.cert_pem, client.cert_chain_pems[0], client.private_key_pem
    files = {name: tmp_path / name for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")}
    for pem, file in zip(pems, files.values(), strict=True):
        pem.write_to_path(file)
    with HttpReceiver(tls=tls) as secure:
        with start(url=secure.url) as exporter:
            exporter.flush(0)
            wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        with start(url=secure.url, **files) as exporter:
            secure.script = iter([reply(308, Location=receiver.url)])
            assert [exporter.flush(30), exporter.flush(30)] == [False, True]
    assert (points(secure.requests, FREED)[0], receiver.times) == (GC.freed_bytes, [])


def test_a_proxy_and_the_urls_password_are_used(start, receiver, monkeypatch):
    monkeypatch.setenv("http_proxy", receiver.url)
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    assert start(url="http://a:b@127.0.0.1:9").flush(30)
    assert receiver.last.path == "http://127.0.0.1:9/v1/metrics"
    assert receiver.last.headers["Authorization"] == "Basic YTpi"


def signed_session():
    session = requests.Session()
    session.headers["x-signed"] = "yes"
    return session


def test_a_credential_provider_makes_the_session(start, receiver, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER", "lab")
    exporter = start()
    assert not exporter.flush(30)
    assert "'lab' is not installed" in caplog.text
    (package := tmp_path / "lab-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: lab\n")
    (package / "entry_points.txt").write_text(
        f"[opentelemetry_otlp_credential_provider]\nlab = {__name__}:signed_session\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert exporter.flush(30)
    assert receiver.last.headers["x-signed"] == "yes"
