"""Ten times the work should cost about ten times as much, and no more memory."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import scan
from benchmarks.harness import Row, background, interleaved, resident_mib, show
from benchmarks.recording import record_cycles
from benchmarks.scraping import our_node, scraper, wait_for_ranks
from tests.support import free_port
from tests.support.examples import ALL
from trainstat import ProfilingStats, Registry
from trainstat.outputs.prometheus import render
from trainstat.outputs.reporter import Reporter
from trainstat.registry import store_of

ABOUT_TEN = 12


def compare(
    work: str, small: Callable[[], object], large: Callable[[], object], rounds: int
) -> Row:
    once, tenfold = interleaved(small, large, rounds=rounds)
    ratio = tenfold / once
    peer = f"a tenth of it: {show(once)}"
    return Row(work, show(tenfold), peer, f"{ratio:.1f}×", "about 10×", ratio <= ABOUT_TEN)


def names(count: int) -> None:
    registry = Registry()
    for name in range(count):
        for stats in ALL:
            registry.record(stats, str(name))
    render(Reporter(store_of(registry), "bench", "0").snapshot().series(), "")


def epochs(times: list[float]) -> None:
    Registry().record(ProfilingStats(epoch_times=times))


def parse(log: Path) -> None:
    command = [sys.executable, "-m", "trainstat", "parse", log]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def rows(folder: Path) -> Iterator[Row]:
    yield compare("Record and render 1,000 names", partial(names, 100), partial(names, 1000), 9)

    few, many = free_port(), free_port()
    with background(our_node, few, 12), background(our_node, many, 120):
        wait_for_ranks(few, 12)
        wait_for_ranks(many, 120)
        yield compare("Scrape 120 ranks", scraper(few), scraper(many), 21)

    times = [1 + index * 7919 % 1000 / 1000 for index in range(100_000)]
    works = partial(epochs, times[:10_000]), partial(epochs, times)
    yield compare("Record 100,000 epoch times", *works, 21)

    for megabytes in (20, 200):
        scan.write_log(folder / f"{megabytes}.log", megabytes)
    works = partial(parse, folder / "20.log"), partial(parse, folder / "200.log")
    yield compare("Parse a 200 MB log, start-up included", *works, 3)

    registry = Registry()
    record_cycles(registry, 10_000)
    before = resident_mib()
    for _ in range(10_000_000):  # with no reader, so the recording thread has to keep it short
        registry.record(ALL[1].__copy__())
    grown = resident_mib() - before
    yield Row("Memory over 10 million records", f"{grown:+.1f} MiB", target="flat", met=grown < 1)
