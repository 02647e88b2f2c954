"""What 1,024 simulated ranks mean for a real Prometheus, and for the dashboards' queries."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness import Row, resident_mib, show, typical_rank
from tests.grafana.boards import interpolate
from tests.support import ROOT, servers, wait_for
from tests.support.scrape import collect
from trainstat import MemoryPoolStats, Registry, catalog
from trainstat.outputs.prometheus import render
from trainstat.outputs.reporter import Reporter
from trainstat.registry import store_of
from trainstat.runtime import clock

RANKS, TARGETS, PACES = 1024, 8, 8
STEP, SCRAPES = 15, 120  # half an hour of history
SHARES = {"startup": 0, "data": 0.03, "forward": 0.3, "backward": 0.5, "optimizer": 0.05}
SHARES |= {"communication": 0.1, "other": 0.02}
ROUNDS = 3  # of a dashboard's queries; the median one counts
TARGET = 5  # seconds, for all of the run dashboard's queries


def gpu_series(seconds: float, now: float) -> Iterator[tuple[str, float]]:
    """What a rank adds when it trains on a GPU under `trainstat run`, and logs its loss."""
    for phase, share in SHARES.items():
        yield f'rank_phase_seconds_total{{WHO,phase="{phase}"}}', share * seconds
        yield f'rank_device_seconds_total{{WHO,phase="{phase}"}}', share * seconds
    for phase in ("forward", "backward", "optimizer"):
        yield f'rank_device_phase_seconds{{WHO,phase="{phase}"}}', SHARES[phase] * STEP / 10
    yield "rank_device_last_progress_timestamp_seconds{WHO}", now
    yield 'rank_device_info{WHO,device="cuda:0",uuid="GPU-RANK"}', 1
    yield 'training_scalar{WHO,name="default",key="loss"}', 100 / seconds
    yield 'training_nonfinite_total{WHO,name="default",key="loss"}', 0


def history(pace: int, start: float) -> list[bytes]:
    """One rank's scrapes, with every metric and with timestamps, from a clock that we advance."""
    now, scrapes = start, []
    with patch.multiple(clock, monotonic=lambda: now, wall=lambda: now):
        registry = typical_rank(Registry())
        reporter = Reporter(store_of(registry), "bench", "RANK")
        shown = store_of(registry).read()["default"]
        others = [m for m in catalog.METRICS.values() if m.labels == ("name",) and m not in shown]
        for tick in range(1, SCRAPES + 1):
            for _ in registry.track(range(10), samples=32 + pace):
                now += STEP / 10
            registry.record(MemoryPoolStats(pool_hits=tick * 9000, pool_misses=tick * 10 * pace))
            store_of(registry).update(
                "default", {m: [0.01 * pace] if m.buckets else pace for m in others}
            )
            lines = render(reporter.snapshot().series(), "")[0].splitlines()
            lines = [line for line in lines if catalog.PHASE_SECONDS.name.encode() not in line]
            for series, value in gpu_series(now - start, now):
                series = series.replace("WHO", 'run="bench",rank="RANK"')
                lines.append(f"trainstat_{series} {value}".encode())
            stamp = b" %d\n" % (now * 1000)
            scrapes.append(b"".join(line + stamp for line in lines if not line.startswith(b"#")))
    return scrapes


class Target(HTTPServer):
    """Answers each scrape with the next 15 s of its ranks' history."""

    def __init__(self, ranks: range, histories: list[list[bytes]]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.ranks, self.histories, self.served = ranks, histories, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        target = self.server
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        for rank in target.ranks if target.served < SCRAPES else ():
            text = target.histories[rank % PACES][target.served]
            self.wfile.write(text.replace(b"RANK", b"%d" % rank))
        target.served += 1

    def log_message(self, *_: object) -> None:
        pass


def run_in_turn(
    server: servers.Database, panels: list[Any], end: float
) -> list[tuple[float, bool]]:
    """The seconds that each of the panels' queries takes, and whether it comes back empty."""
    results = []
    for panel, target in ((p, target) for p in panels for target in p.get("targets", ())):
        step = max(STEP, STEP * SCRAPES // panel.get("maxDataPoints", SCRAPES))  # as Grafana does
        query = interpolate(target["expr"], interval=STEP, run="bench", __range="30m")
        span = {"start": end - STEP * SCRAPES, "end": end, "step": step}
        route, when = ("query", {"time": end}) if target.get("instant") else ("query_range", span)
        started = time.perf_counter()
        empty = not server.api(route, query=query, **when)["result"]
        results.append((time.perf_counter() - started, empty))
    return results


def open_dashboard(server: servers.Database, file: Path, end: float) -> Iterator[Row]:
    board = json.loads(file.read_text())
    # Its annotations are queries too, and load with it.
    shown = [*board["panels"], {"targets": board.get("annotations", {}).get("list", [])}]
    folded = [panel for item in board["panels"] for panel in item.get("panels", [])]
    parts = {"as it opens": shown} | ({"with every row": shown + folded} if folded else {})
    for part, panels in parts.items():
        rounds = [run_in_turn(server, panels, end) for _ in range(ROUNDS)]
        rounds.sort(key=lambda results: sum(seconds for seconds, _ in results))
        seconds, empty = zip(*rounds[ROUNDS // 2], strict=True)
        work = f"Dashboard `{file.stem}` {part}: {len(seconds)} queries, {sum(empty)} empty"
        row = Row(work, f"{show(sum(seconds))} in turn", result=f"slowest {show(max(seconds))}")
        if file.stem == "trainstat-run" and panels is not shown:
            row = row._replace(target=show(TARGET), met=sum(seconds) < TARGET)
        yield row


def rows(folder: Path) -> Iterator[Row]:
    typical = len(collect(typical_rank(Registry())).samples)
    end = time.time()
    histories = [history(pace, end - STEP * SCRAPES) for pace in range(PACES)]
    yield Row("Series per rank: five types and a loop", str(typical))
    yield Row("The same with every PyTorch metric, on a GPU", str(histories[0][-1].count(b"\n")))

    with ExitStack() as stack:
        targets = [Target(range(first, RANKS, TARGETS), histories) for first in range(TARGETS)]
        for target in targets:
            stack.callback(target.shutdown)
        ports = [target.server_port for target in targets]
        server = stack.enter_context(servers.prometheus(folder, ports, interval="1s"))
        wait_for(lambda: all(target.served > SCRAPES for target in targets), 600, interval=1)
        series = server.api("status/tsdb")["headStats"]["numSeries"]
        result = f"{series / STEP:,.0f} samples/s, {resident_mib(server.process.pid):,.0f} MiB"
        yield Row(f"{RANKS:,} such ranks in Prometheus", f"{series:,} series", result=result)
        for file in sorted((ROOT / "grafana/dashboards").glob("*.json")):
            yield from open_dashboard(server, file, end)
