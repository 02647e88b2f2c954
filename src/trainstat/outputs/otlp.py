"""Pushing snapshots with the OpenTelemetry SDK's exporters, and none of its global state."""

import importlib
import itertools
import logging
import threading
from urllib.parse import urlsplit

from opentelemetry import context
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from trainstat.catalog import Metric
from trainstat.model.snapshot import Snapshot
from trainstat.model.values import Histogram
from trainstat.outputs.otlp_config import Target
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import clock
from trainstat.store.worker import Ticket, Worker

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE
_FIRST_PUSH_SECONDS = 1.0


class _Thread(threading.local):
    complaints: list[str] | None = None


_thread = _Thread()


def _intercept(record: logging.LogRecord) -> bool:
    """Keep the SDK's line per retry out of the job's log, but only for our own pushes."""
    if _thread.complaints is None:
        return True
    _thread.complaints.append(record.getMessage())
    return False


class Pusher(Worker):
    """Pushes cumulative totals, so a failed push loses nothing that the next does not bring."""

    def __init__(self, reporter: Reporter, target: Target) -> None:
        super().__init__("otlp", reporter.faults)
        self.interval = min(_FIRST_PUSH_SECONDS, target.interval)
        self._reporter, self._target = reporter, target
        self._started = clock.wall()
        self._attributes = OTELResourceDetector().detect()
        package = f"opentelemetry.exporter.otlp.proto.{'grpc' if target.grpc else 'http'}"
        try:
            self._class = importlib.import_module(f"{package}.metric_exporter").OTLPMetricExporter
        except ModuleNotFoundError as error:
            if not target.grpc:
                raise
            raise ValueError(
                "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs trainstat's grpc extra: pip install "
                "opentelemetry-exporter-otlp-proto-grpc, or use http/protobuf"
            ) from error
        for module in ("metric_exporter", "exporter"):
            logging.getLogger(f"{package}.{module}").addFilter(_intercept)
        self._exporter: export.MetricExporter | None = self._class(endpoint=target.url)

    def request(self, *, last: bool = False) -> Ticket:
        # A push that is this late is pausing between retries of old values. Shutting its
        # exporter down ends the pause, so that the new values get their try in time.
        if self.busy_for() > 0.5:
            self.finish()
        return super().request(last=last)

    def job(self) -> bool:
        if (snapshot := self._reporter.snapshot()) is None:
            return True
        self.interval = self._target.interval
        exporter = self._exporter = self._exporter or self._class(endpoint=self._target.url)
        complaints = _thread.complaints = []
        # As the SDK's own reader does, so that an instrumented HTTP client does not trace this.
        token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        try:
            if exporter.export(self._encode(snapshot)) is export.MetricExportResult.SUCCESS:
                return True
        except Exception as error:  # noqa: BLE001 (older exporters raise connection errors)
            complaints.append(repr(error))
        finally:
            context.detach(token)
        url = urlsplit(self._target.url)
        where = url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
        cause = complaints[0] if complaints else "no reason given"
        message = f"cannot push to {where}: {cause}. The next push that arrives brings all totals"
        self.faults.report("otlp", message, key="otlp")
        return False

    def finish(self) -> None:
        exporter, self._exporter = self._exporter, None
        if exporter:
            exporter.shutdown(timeout_millis=0)

    def _encode(self, snapshot: Snapshot) -> export.MetricsData:
        who = snapshot.identity
        # These become `job` and `instance`. The id is stable so that a restarted rank continues
        # its own series, instead of leaving them behind as a rank that went silent.
        service = {"service.name": "trainstat", "service.instance.id": f"{who.run}/{who.rank}"}
        resource = Resource(service).merge(self._attributes)
        scope = InstrumentationScope("trainstat")
        metrics = _metrics(snapshot, int(self._started * 1e9))
        scoped = export.ScopeMetrics(scope, metrics, "")
        return export.MetricsData([export.ResourceMetrics(resource, [scoped], "")])


def _metrics(snapshot: Snapshot, start: int) -> list[export.Metric]:
    now = int(snapshot.heartbeat * 1e9)
    numbers: dict[Metric, list[export.NumberDataPoint]] = {}
    histograms: dict[Metric, list[export.HistogramDataPoint]] = {}
    for metric, labels, value in snapshot.series():
        if isinstance(value, Histogram):
            counts = [b - a for a, b in itertools.pairwise((0, *value.counts))]
            point = export.HistogramDataPoint(
                labels, start, now, value.counts[-1], value.sum, counts, metric.buckets,
                min=None, max=None,  # optional in OTLP, and not measured
            )  # fmt: skip
            histograms.setdefault(metric, []).append(point)
        else:
            numbers.setdefault(metric, []).append(export.NumberDataPoint(labels, start, now, value))

    data: dict[Metric, export.Sum | export.Gauge | export.Histogram] = {}
    for metric, points in numbers.items():
        counter = metric.kind == "counter"
        data[metric] = export.Sum(points, _CUMULATIVE, True) if counter else export.Gauge(points)
    for metric, buckets in histograms.items():
        data[metric] = export.Histogram(buckets, _CUMULATIVE)
    # Under their full Prometheus names, which come out the same with or without translation.
    return [export.Metric(m.name, m.help, m.unit, points) for m, points in data.items()]
