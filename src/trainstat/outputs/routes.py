"""What the HTTP server answers, by path."""

from collections.abc import Callable, Iterable
from pathlib import Path

from trainstat.model.snapshot import Series
from trainstat.outputs import prometheus
from trainstat.outputs.http import Routes

_PAGE = Path(__file__).with_name("status.html").read_bytes()


def routes(series: Callable[[], Iterable[Series]]) -> Routes:
    return {
        "/metrics": lambda accept: prometheus.render(series(), accept),
        "/": lambda accept: (_PAGE, "text/html; charset=utf-8"),
    }
