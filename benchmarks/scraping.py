"""A scrape over HTTP of a node with 64 live ranks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import prometheus_client as client
from prometheus_client import multiprocess, values

import trainstat
from benchmarks.harness import (
    Row,
    background,
    faster,
    interleaved,
    resident_mib,
    show,
    typical_rank,
)
from tests.support import free_port, get, wait_for
from tests.support.jobs import on_demand_server
from tests.support.scrape import scrape
from trainstat import catalog
from trainstat.outputs.fact_series import OwnFacts
from trainstat.outputs.reporter import Reporter
from trainstat.registry import store_of

RANKS, PASSERS_BY = 64, 1000
LINGER = 20  # long enough to measure while they linger


def our_node(port: int, ranks: int = RANKS) -> None:
    for rank in range(ranks):
        trainstat.start(typical_rank(trainstat.Registry()), run="bench", rank=rank, port=port)


def their_node(port: int, folder: str) -> None:
    """The same series from 64 process ids in prometheus-client's multiprocess mode."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    for rank in range(RANKS):
        values.ValueClass = values.MultiProcessValue(lambda rank=rank: rank)
        reporter = Reporter(store_of(typical_rank(trainstat.Registry())), "bench", str(rank))
        once_started = catalog.CORE_WAIT, {"run": "bench", "rank": str(rank)}, 0.0
        for metric, labels, value in (*OwnFacts().series(reporter.snapshot()), once_started):
            common = {"labelnames": labels, "registry": None}
            if metric.kind == "counter":
                client.Counter(metric.name, metric.help, **common).labels(**labels).inc(value)
            elif metric.kind == "gauge":
                gauge = client.Gauge(
                    metric.name, metric.help, multiprocess_mode="livesum", **common
                )
                gauge.labels(**labels).set(value)
            else:
                histogram = client.Histogram(
                    metric.name, metric.help, buckets=metric.buckets, **common
                )
                histogram.labels(**labels).observe(value.sum)
    registry = client.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    client.start_http_server(port, "127.0.0.1", registry)


def come_and_go(port: int) -> None:
    import trainstat.node.starter  # once, instead of in every child

    for index in range(PASSERS_BY):
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            registry = typical_rank(trainstat.Registry())
            trainstat.start(registry, run=f"short-{index}", port=port, linger=LINGER).close()
            os._exit(0)


def scraper(port: int):
    return partial(get, f"http://127.0.0.1:{port}/metrics")


def wait_for_ranks(port: int, count: int) -> None:
    wait_for(lambda: len(scrape(port).select("rank_info")) == count, timeout=120, interval=1)


def rows(folder: Path) -> Iterator[Row]:
    clean, churned, peer = (free_port() for _ in range(3))
    with ExitStack() as stack:
        stack.enter_context(background(our_node, clean))
        stack.enter_context(background(their_node, peer, str(folder)))
        wait_for_ranks(clean, RANKS)
        series = scrape(peer).series.keys()
        assert len(scrape(clean).series.keys() ^ series) == 1  # our server's own error counter
        ours, theirs = interleaved(scraper(clean), scraper(peer), rounds=41)
        work = f"A scrape of {RANKS} ranks, {len(series):,} series"
        yield faster(work, ours, "prometheus-client multiprocess", theirs, 2.3)
        yield Row(
            "The node server's memory then", f"{resident_mib(on_demand_server(clean)):.0f} MiB"
        )

        def against_clean(work: str, target: float | None = None) -> Row:
            after, before = interleaved(scraper(churned), scraper(clean), rounds=31)
            ratio = after / before
            row = Row(work, show(after), f"our clean scrape: {show(before)}", f"{ratio:.2f}×")
            return row._replace(target=f"{target}×", met=ratio <= target) if target else row

        stack.enter_context(background(our_node, churned))
        with background(come_and_go, churned):
            lingering = against_clean("The same while the last 128 of them linger")
        wait_for_ranks(churned, RANKS)
        yield against_clean(f"A scrape after {PASSERS_BY:,} processes came and went", 1.2)
        yield lingering
