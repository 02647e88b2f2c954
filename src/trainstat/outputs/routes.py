"""What the HTTP server answers, by path."""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from trainstat.model.snapshot import Series
from trainstat.model.status import Status
from trainstat.outputs import prometheus
from trainstat.outputs.http import Routes

_PAGE = Path(__file__).with_name("status.html").read_bytes()


def routes(series: Callable[[], Iterable[Series]], status: Callable[[], Status]) -> Routes:
    return {
        "/metrics": lambda accept: prometheus.render(series(), accept),
        "/status.json": lambda accept: (msgspec.json.encode(status()), "application/json"),
        "/": lambda accept: (_PAGE, "text/html; charset=utf-8"),
    }
