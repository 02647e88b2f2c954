"""What the training thread pays for `record`, `track`, `phase` and `log`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, Counter, Gauge, Summary

from benchmarks.harness import Row, faster, interleaved, show
from trainstat import GcStats, Registry, catalog
from trainstat.registry import store_of

LABELS = {"run": "bench", "rank": "0", "name": "default"}
CYCLES, ROUNDS = 20_000, 31


def record_cycles(registry: Registry, count: int) -> None:
    record = registry.record
    for freed in range(count):
        record(
            GcStats(
                total_tensors=88, reachable=22, collected=65, freed_bytes=freed, pinned_tensors=6
            )
        )
    assert store_of(registry).read()["default"][catalog.GC_CYCLES] % count == 0


def with_prometheus_client():
    registry = CollectorRegistry()

    def child(kind, name):
        return kind(name, "", LABELS, registry=registry).labels(**LABELS)

    a, b, c = (child(Counter, name).inc for name in "abc")
    d, e, f, g, h = (child(Gauge, name).set for name in "defgh")

    def work(total=88, reachable=22, collected=65, pinned=6):
        for freed in range(CYCLES):
            a(), b(collected), c(freed), d(total), e(reachable), f(pinned)
            g(max(0, total - reachable - collected)), h(collected / total)

    return work


def with_opentelemetry():
    meter = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False).get_meter("bench")
    a, b, c = (meter.create_counter(name).add for name in "abc")
    d, e, f, g, h = (meter.create_gauge(name).set for name in "defgh")

    def work(total=88, reachable=22, collected=65, pinned=6, at=LABELS):
        for freed in range(CYCLES // 20):
            a(1, at), b(collected, at), c(freed, at), d(total, at), e(reachable, at), f(pinned, at)
            g(max(0, total - reachable - collected), at), h(collected / total, at)

    return work


def rows(_: Path) -> Iterator[Row]:
    registry = Registry()
    works = lambda: record_cycles(registry, CYCLES), with_prometheus_client(), with_opentelemetry()
    ours, client, otel = (seconds / CYCLES for seconds in interleaved(*works, rounds=ROUNDS))
    work = "One `GcStats`: construct, validate, record, fold"
    yield faster(work, ours, "prometheus-client, pre-bound", client, 7)
    yield faster("The same", ours, "OpenTelemetry SDK", otel * 20, 100)

    batches = [(np.zeros((32, 4)), np.zeros(32))] * CYCLES

    def loop(source):
        for _ in source:
            pass
        store_of(registry).read()

    works = lambda: loop(registry.track(batches)), lambda: loop(batches)
    tracked, bare = (seconds / CYCLES for seconds in interleaved(*works, rounds=ROUNDS))
    added = tracked - bare
    peer = f"a bare loop: {show(bare)}"
    yield Row(
        "`track`, per step", show(tracked), peer, f"{show(added)} added", "3 μs", added < 3e-6
    )
    yield from phases_and_scalars(registry)


def phases_and_scalars(registry: Registry) -> Iterator[Row]:
    theirs = CollectorRegistry()
    timer, gauge = Summary("a", "", registry=theirs).time, Gauge("b", "", registry=theirs).set

    def phase(open_phase, *name):
        for _ in range(CYCLES):
            with open_phase(*name):
                pass

    def log():
        for _ in range(CYCLES):
            registry.log({"loss": 0.5, "lr": 0.1})
        store_of(registry).read()

    def set_gauges():
        for _ in range(CYCLES):
            gauge(0.5), gauge(0.1)

    works = lambda: phase(registry.phase, "mine"), lambda: phase(timer), log, set_gauges
    times = [seconds / CYCLES for seconds in interleaved(*works, rounds=ROUNDS)]
    for work, ours, peer, other, target in (
        ("`phase`, entered and left", times[0], "`Summary.time`", times[1], 2e-6),
        ("`log`, per float, two a call", times[2] / 2, "`Gauge.set`", times[3] / 2, 1e-6),
    ):
        peer, result = f"prometheus-client's {peer}: {show(other)}", f"{ours / other:.2f} of it"
        yield Row(work, show(ours), peer, result, show(target), ours < target)
