"""What the HTTP server answers, by path."""

from collections.abc import Callable, Iterable

import msgspec

from trainstat.model.snapshot import Series
from trainstat.model.status import Status
from trainstat.outputs import prometheus
from trainstat.outputs.http import Routes
from trainstat.outputs.page import PAGE


def routes(series: Callable[[], Iterable[Series]], status: Callable[[], Status]) -> Routes:
    return {
        "/metrics": lambda accept: prometheus.render(series(), accept),
        "/status.json": lambda accept: (
            msgspec.json.encode(_live_first(status())),
            "application/json",
        ),
        "/": lambda accept: (PAGE, "text/html; charset=utf-8"),
    }


def _live_first(status: Status) -> Status:
    live = status.live_findings()
    findings = sorted(status.findings, key=lambda finding: finding not in live)
    return msgspec.structs.replace(status, findings=tuple(findings))
