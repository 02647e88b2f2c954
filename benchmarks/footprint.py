"""What a rank pays outside its loop: the import, and the background threads."""

import itertools
import multiprocessing
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trainstat
from benchmarks import loop
from benchmarks.harness import Row, show, typical_rank
from tests.support import free_port, servers
from tests.support.examples import GC, POOL
from trainstat.integrations.torch import instrument

SECONDS = 45


def import_seconds(module: str) -> float:
    code = f"from time import perf_counter as t; a = t(); import {module}; print(t() - a)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def background_share(pytorch: bool = False, **settings: object) -> float:
    """The CPU time of trainstat's threads per second, beside a loop of 100 steps a second."""
    registry = typical_rank(trainstat.Registry())
    registry.watch(lambda: POOL, name="host")

    def used() -> float:
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("trainstat")]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)

    with trainstat.start(registry, port=free_port(), **settings) as exporter:
        steps = itertools.repeat(None)
        if pytorch:
            instrument(registry=registry)
            next(steps := loop.steps(8))
        assert exporter.flush(30)
        before, started = used(), time.monotonic()
        for _ in registry.track(range(SECONDS * 100), samples=32):
            registry.record(GC)
            next(steps)
            time.sleep(0.01)
        return (used() - before) / (time.monotonic() - started)


def rows(folder: Path) -> Iterator[Row]:
    with servers.victoria_metrics(folder) as receiver:
        everything = {"pytorch": True, "otlp_endpoint": receiver.otlp_endpoint}
        for work, settings in (
            ("Background CPU per rank", {}),
            ("The same with everything on: PyTorch's probes and OTLP", everything),
        ):
            # In a process of its own, or the receiver would be measured as one of its workers.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                share = pool.submit(background_share, **settings).result()
            yield Row(work, f"{share:.2%} of a core", target="0.3%", met=share <= 0.003)

    pairs = [(import_seconds("trainstat"), import_seconds("prometheus_client")) for _ in range(31)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    peer = f"`import prometheus_client`: {show(theirs)}"
    result = f"{theirs / ours:.1f}× faster"
    yield Row("`import trainstat`", show(ours), peer, result, "no slower", ours <= theirs)
