"""What the HTTP server answers, by path."""

from collections.abc import Callable, Iterable

import msgspec

from trainstat.model.report import Report
from trainstat.model.snapshot import Series
from trainstat.model.status import Status
from trainstat.outputs import prometheus
from trainstat.outputs.http import Routes
from trainstat.outputs.page import PAGE

_JSON = "application/json"


def routes(
    series: Callable[[], Iterable[Series]],
    status: Callable[[], Status],
    report: Callable[[], Report],
) -> Routes:
    return {
        "/metrics": lambda accept: prometheus.render(series(), accept),
        "/status.json": lambda accept: (msgspec.json.encode(status()), _JSON),
        "/report.json": lambda accept: (msgspec.json.encode(report()), _JSON),
        "/": lambda accept: (PAGE, "text/html; charset=utf-8"),
    }
