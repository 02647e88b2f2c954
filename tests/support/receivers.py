"""OTLP receivers that keep what they are sent, for looking at the requests themselves."""

import gzip
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)


def points(requests, name):
    """Every value pushed for a counter or gauge, in order of arrival."""
    return [
        point.as_double or point.as_int
        for request in requests
        for resource in request.resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        if metric.name == name
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


def reply(status, body=b"", **headers):
    """An answer for `HttpReceiver.script`. Write a header's dashes as underscores."""

    def send(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return send


def hang(handler):
    handler.server.closed.wait()


def trickle(handler):
    reply(200)(handler)
    while not handler.server.closed.wait(0.02):
        handler.wfile.write(b" ")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if encoding := self.headers["Content-Encoding"]:
            body = {"gzip": gzip, "deflate": zlib}[encoding].decompress(body)
        if self.headers["Content-Type"] == "application/json":
            request = json_format.Parse(body, ExportMetricsServiceRequest())
        else:
            request = ExportMetricsServiceRequest.FromString(body)
        self.body, self.server.last = body, self
        self.server.times.append(time.monotonic())
        if answer := next(self.server.script, None):
            with suppress(ConnectionError):
                answer(self)
        else:
            self.server.requests.append(request)
            reply(200)(self)

    def log_message(self, *_):
        pass


class HttpReceiver(ThreadingHTTPServer):
    """Gives the answers that `script` yields, and after them keeps each request in `requests`."""

    def __init__(self, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.requests, self.times, self.script, self.closed = [], [], iter(()), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
