"""Where to push, from the standard `OTEL_*` variables. Imports nothing of OpenTelemetry."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct

from trainstat.runtime import config

T = TypeVar("T")

DEFAULT_INTERVAL = 15.0


class Target(Struct, frozen=True):
    url: str
    grpc: bool
    interval: float


def target(base_url: str | None) -> Target | None:
    """The configured receiver, or None if there is none."""
    get = os.environ.get
    if get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    variable = _variable("ENDPOINT")
    exporters = (get("OTEL_METRICS_EXPORTER") or "otlp").replace(" ", "").lower().split(",")
    if base_url is None and not (get(variable) and "otlp" in exporters):
        return None

    grpc = _option("PROTOCOL", config.one_of("http/protobuf", "grpc")) == "grpc"
    url = config.setting("otlp_endpoint", base_url, variable, lambda value: _url(value, grpc))
    assert url is not None
    if not grpc and (base_url is not None or "_METRICS_" not in variable):
        url = f"{url.rstrip('/')}/v1/metrics"
    # The exporter reads these itself, but ignores a bad value or fails on it only when pushing.
    _option("TIMEOUT", _positive)
    _option("COMPRESSION", config.one_of("gzip", "deflate", "none"))
    for file in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        _option(file, config.readable_file)
    milliseconds = config.setting("", None, "OTEL_METRIC_EXPORT_INTERVAL", _positive)
    return Target(url, grpc, milliseconds / 1000 if milliseconds else DEFAULT_INTERVAL)


def _variable(option: str) -> str:
    specific = f"OTEL_EXPORTER_OTLP_METRICS_{option}"
    return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _option(option: str, parse: Callable[[Any], T]) -> T | None:
    return config.setting("", None, _variable(option), parse)


def _positive(value: str) -> float:
    if not (number := config.duration(value)):
        raise ValueError("use a number above 0")
    return number


def _url(value: object, grpc: bool) -> str:
    url = str(value).strip()
    parts = urlsplit(f"http://{url}" if grpc and "://" not in url else url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"use a URL such as http://localhost:{4317 if grpc else 4318}")
    return url
