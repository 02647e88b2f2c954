import socket
import threading
import time

import pytest

import trainstat
from tests.outputs.test_prometheus import SNAPSHOT_METRICS, record_everything
from tests.support import free_port, servers, wait_for
from tests.support.examples import GC
from tests.support.receivers import HttpReceiver, points
from tests.support.scrape import scrape
from trainstat import catalog
from trainstat.outputs import otlp_ranks
from trainstat.outputs.fact_series import OwnFacts

FREED = "trainstat_gc_freed_bytes_total"


@pytest.fixture
def receiver():
    with HttpReceiver() as receiver:
        yield receiver


@pytest.fixture(params=["refusing", "silent"])
def dead_collector(request):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if request.param == "silent":
            server.listen()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def comparable(name, labels):
    """A series without the receiver's own labels, and with `le` as a number: 5.0 is pushed as 5."""
    own = {k: v for k, v in labels.items() if k not in ("job", "instance", "__name__")}
    own = {k: v for k, v in own.items() if not k.startswith(("service", "scope"))}
    own = {k: v for k, v in own.items() if v}  # to Prometheus, an empty label is none
    return name, frozenset((k, float(v) if k == "le" else v) for k, v in own.items())


@pytest.mark.full
def test_every_metric_is_the_same_by_scrape_and_by_otlp(tmp_path, port):
    with (
        servers.victoria_metrics(tmp_path) as pushed,
        servers.prometheus(tmp_path, [port]) as scraped,
    ):
        with trainstat.start(run="parity", otlp_endpoint=pushed.otlp_endpoint) as exporter:
            record_everything()
            assert exporter.flush(30)
        # Closed, so both routes hold the same last snapshot.
        shown = [sample for sample in scrape(port).samples if "run" in sample.labels]
        shown = [sample for sample in shown if "silence" not in sample.name]  # an age
        expected = {comparable(s.name, s.labels): s.value for s in shown}
        assert all(
            any(s.name.startswith(m.name) for s in shown)
            for m in SNAPSHOT_METRICS
            if m is not catalog.SILENCE
        )

        for database in (scraped, pushed):
            heartbeat = scrape(port).value("rank_heartbeat_timestamp_seconds")
            query = f"abs(trainstat_rank_heartbeat_timestamp_seconds - {heartbeat}) < 0.002"
            wait_for(lambda: database.query(query))  # noqa: B023
            rows = database.query(
                '{__name__=~"trainstat_.*", __name__!~".*silence.*", run="parity"}'
            )
            found = {comparable(labels["__name__"], labels): value for labels, value in rows}
            assert found == pytest.approx(expected, rel=1e-11)  # VictoriaMetrics keeps 12 digits


def test_prometheus_would_rename_nothing(receiver):
    """VictoriaMetrics forgives some units that Prometheus's translator appends to the name."""
    with trainstat.start(serve="off", otlp_endpoint=receiver.url) as exporter:
        record_everything()
        assert exporter.flush(30)
    metrics = receiver.requests[-1].resource_metrics[0].scope_metrics[0].metrics
    names = {metric.name for metric in metrics} - {catalog.CORE_WAIT.name}
    assert names == {each.name for each in SNAPSHOT_METRICS}
    for metric in metrics:
        words = metric.name.split("_")
        unit = {"By": "bytes", "s": "seconds", "1": None, "": None}[metric.unit]
        if unit and unit not in words:
            words.append(unit)
        for suffix, applies in (
            ("total", metric.HasField("sum") and metric.sum.is_monotonic),
            ("ratio", metric.HasField("gauge") and metric.unit == "1"),
        ):
            if applies:
                words = [*(word for word in words if word != suffix), suffix]
        assert "_".join(words) == metric.name


def test_headers_compression_interval_and_resource_come_from_the_environment(monkeypatch, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=lab")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=vision")
    with trainstat.start(serve="off", run="a", rank=1) as exporter:
        assert exporter.port is None
        assert exporter.flush(30)
        assert receiver.requests == []  # nothing to say yet
        trainstat.record(GC)
        wait_for(lambda: len(receiver.requests) >= 5)
    assert set(points(receiver.requests, FREED)) == {GC.freed_bytes}
    assert receiver.last.path == "/v1/metrics"
    assert receiver.last.headers["x-tenant"] == "lab"
    assert receiver.last.headers["Content-Encoding"] == "gzip"
    resource = receiver.requests[0].resource_metrics[0].resource
    assert {pair.key: pair.value.string_value for pair in resource.attributes} == {
        "service.name": "trainstat",
        "service.instance.id": "a/1",
        "team": "vision",
    }


@pytest.mark.parametrize(("serve", "taker"), [("thread", "publish"), ("off", "facts")])
def test_a_ranks_history_is_kept_between_pushes(monkeypatch, receiver, port, serve, taker):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
    monkeypatch.setattr(otlp_ranks, "STRETCH_SECONDS", 0.0)
    monkeypatch.setattr(otlp_ranks.Follower, "interval", 0.1)
    takers, add = [], OwnFacts.add

    def noted(facts, snapshot):
        takers.append(threading.current_thread().name)
        return add(facts, snapshot)

    monkeypatch.setattr(OwnFacts, "add", noted)
    with trainstat.start(serve=serve, port=port, otlp_endpoint=receiver.url):
        trainstat.record(GC)
        wait_for(lambda: takers.count(f"trainstat-{taker}") >= 2)
        assert set(takers) <= {f"trainstat-{taker}", "trainstat-otlp"}


def test_grpc_without_its_extra_says_what_to_install(jobs):
    job = jobs.script(
        "sys.modules['grpc'] = None\nexporter = trainstat.start(otlp_endpoint='127.0.0.1:9')\n"
        "trainstat.step(1); assert not exporter.flush(30)",
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
    )
    assert job.end() == 0
    (warning,) = job.warnings()
    assert "pip install opentelemetry-exporter-otlp-proto-grpc" in warning


def test_an_applications_own_opentelemetry_is_left_alone(jobs, receiver):
    names = jobs.rank(freed=7, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url).run(
        "from opentelemetry import metrics\n"
        "from opentelemetry.sdk.metrics import MeterProvider, export\n"
        "reader = export.InMemoryMetricReader()\n"
        "metrics.set_meter_provider(MeterProvider([reader]))\n"  # ignored if one was set before
        "metrics.get_meter('app').create_counter('theirs').add(1)\n"
        "assert exporter.flush(20)\n"
        "scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics\n"
        "result = [metric.name for scope in scopes for metric in scope.metrics]"
    )
    assert names == ["theirs"]
    assert (points(receiver.requests, FREED)[-1], points(receiver.requests, "theirs")) == (7, [])


def test_a_dead_collector_holds_up_neither_flush_nor_exit(jobs, dead_collector):
    # These are the promised deadlines, not measures of speed: the SDK alone takes 7 s or more.
    job = jobs.python(OTEL_EXPORTER_OTLP_ENDPOINT=dead_collector, TRAINSTAT_SERVE="off")
    job.run("exporter = trainstat.start(); trainstat.record(GcStats())")
    started = time.monotonic()
    assert job.run("result = exporter.flush(0.5)") is False
    flushed = time.monotonic()
    assert job.end() == 0
    assert flushed - started < 6
    assert time.monotonic() - flushed < 6
    (warning,) = job.warnings()
    assert f"cannot push to {dead_collector}" in warning


@pytest.mark.full
def test_totals_are_whole_when_the_collector_returns(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    port = free_port()
    exporter = trainstat.start(serve="off", otlp_endpoint=f"http://user:secret@127.0.0.1:{port}")
    for _ in range(3):
        trainstat.record(GC)
        assert not exporter.flush(30)
    with HttpReceiver(port) as receiver:
        assert exporter.flush(30)
        exporter.close()
    assert points(receiver.requests, FREED)[-1] == 3 * GC.freed_bytes
    assert max(points(receiver.requests, "trainstat_exporter_errors_total")) >= 3
    (message,) = caplog.messages
    assert f"cannot push to http://127.0.0.1:{port}/v1/metrics" in message
    assert "secret" not in message


@pytest.mark.full
def test_a_clean_exit_delivers_the_last_values_even_during_a_retry(jobs):
    port = free_port()
    job = jobs.python(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}")
    job.run("exporter = trainstat.start(); trainstat.record(GcStats(freed_bytes=1))")
    assert job.run("result = exporter.flush(4.5)") is False  # by now the pauses are seconds long
    with HttpReceiver(port) as receiver:
        job.run("trainstat.record(GcStats(freed_bytes=2))")
        assert job.end() == 0
    assert points(receiver.requests, FREED)[-1] == 3
    assert points(receiver.requests[-1:], "trainstat_rank_state") == [0, 1, 0]


def test_a_forked_child_pushes_nothing_of_its_parents(jobs, receiver):
    job = jobs.rank(freed=180, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
    job.run(
        "if not os.fork():\n"
        "    trainstat.record(GcStats(freed_bytes=1)); exporter.flush()\n"
        "    exporter.close(); sys.exit()\n"
        "os.wait()\n"
        "if not os.fork():\n"
        "    trainstat.start(run='child'); trainstat.record(GcStats(freed_bytes=5)); sys.exit()\n"
        "os.wait()"
    )
    assert set(points(receiver.requests, FREED)) == {180, 5}
    finished = [each for each in receiver.requests if points([each], "trainstat_rank_state")[1]]
    assert set(points(finished, FREED)) == {5}
