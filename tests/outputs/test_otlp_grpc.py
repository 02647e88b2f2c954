"""Pushes over gRPC, from a job of their own to a real server."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import trustme
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)

from tests.support.receivers import points

pytestmark = pytest.mark.full

FREED = "trainstat_gc_freed_bytes_total"


@pytest.fixture
def receiver():
    """Gives the answers in `script`, and after them keeps each request."""
    import grpc
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as service

    state = SimpleNamespace(script=[], requests=[], server=grpc.server(ThreadPoolExecutor(4)))

    class Servicer(service.MetricsServiceServicer):
        def Export(self, request, context):
            state.metadata = dict(context.invocation_metadata())
            if state.script:
                return state.script.pop(0)(context)
            state.requests.append(request)
            return ExportMetricsServiceResponse()

    service.add_MetricsServiceServicer_to_server(Servicer(), state.server)
    yield state
    state.server.stop(0).wait()


def refuse(code, seconds=None):
    def answer(context):
        import grpc

        if seconds is not None:
            status = Status()
            status.details.add().Pack(RetryInfo(retry_delay={"seconds": seconds}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode[code], "its reason")

    return answer


def reject(context):
    fields = {"rejected_data_points": 3, "error_message": "its reason"}
    return ExportMetricsServiceResponse(partial_success=fields)


def hang(context):
    context.add_callback((ended := Event()).set)
    ended.wait()
    return ExportMetricsServiceResponse()


def start(jobs, receiver, endpoint="http://127.0.0.1:{}", tls=None, **options):
    server = receiver.server
    port = server.add_secure_port("127.0.0.1:0", tls) if tls else None
    port = port or server.add_insecure_port("127.0.0.1:0")
    server.start()
    options |= {"ENDPOINT": endpoint.format(port), "PROTOCOL": "grpc"}
    job = jobs.python(**{f"OTEL_EXPORTER_OTLP_{name}": value for name, value in options.items()})
    job.run(
        "from trainstat.outputs import otlp; otlp._FIRST_PUSH_SECONDS = 999\n"
        "exporter = trainstat.start(serve='off'); trainstat.record(GcStats(freed_bytes=7))"
    )
    return job


@pytest.mark.parametrize(
    "options",
    [
        {"COMPRESSION": "none", "TIMEOUT": 0},
        {"COMPRESSION": "gzip", "endpoint": "dns:///127.0.0.1:{}", "INSECURE": "true"},
    ],
)
def test_values_and_headers_arrive(jobs, receiver, options):
    job = start(jobs, receiver, HEADERS="X-Tenant=lab", **options)
    assert job.run("result = exporter.flush(30); trainstat.record(GcStats(freed_bytes=2))")
    assert (job.end(), job.warnings()) == (0, [])
    assert (points(receiver.requests, FREED), receiver.metadata["x-tenant"]) == ([7, 9], "lab")


def test_each_answer_is_retried_or_reported_as_the_specification_says(jobs, receiver):
    job = start(jobs, receiver, TIMEOUT=3000)
    for answer, delivered in [
        (refuse("UNAVAILABLE"), True),
        (refuse("RESOURCE_EXHAUSTED", 0), True),
        (refuse("RESOURCE_EXHAUSTED"), False),
        (refuse("UNAUTHENTICATED"), False),
        (reject, False),
        (hang, False),
        (refuse("UNAVAILABLE", 600), False),
    ]:
        receiver.script.append(answer)
        assert job.run("result = exporter.flush(30)") is delivered
    assert job.run("result = exporter.flush(30)") is False
    assert (job.end(), points(receiver.requests, FREED)) == (0, [7, 7])
    expected = [
        "RESOURCE_EXHAUSTED (its reason)",
        "UNAUTHENTICATED (its reason)",
        "3 of them: its reason",
        "DEADLINE_EXCEEDED",
        "UNAVAILABLE (its reason). It asks for a pause of 600 s",
    ]
    for words, warning in zip(expected, job.warnings(), strict=True):
        assert words in warning


@pytest.mark.parametrize("mutual", [True, False])
def test_tls_with_a_client_certificate_or_with_its_key_alone(jobs, receiver, tmp_path, mutual):
    import grpc

    own = (authority := trustme.CA()).issue_cert("127.0.0.1")
    pems = {"CERTIFICATE": authority.cert_pem, "CLIENT_KEY": own.private_key_pem}
    pems |= {"CLIENT_CERTIFICATE": own.cert_chain_pems[0]} if mutual else {}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), mutual)
    job = start(jobs, receiver, "127.0.0.1:{}", tls, **{name: tmp_path / name for name in pems})
    assert job.run("result = exporter.flush(30)")
    assert (job.end(), points(receiver.requests, FREED)[-1]) == (0, 7)
