"""The judge on 10,240 ranks, and `trainstat status` over 128 simulated machines of 8."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from benchmarks.harness import Row, interleaved, show
from tests.cluster.machines import hang, spread
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.judge import judge
from trainstat.model.facts import Facts
from trainstat.model.report import Moment, Report
from trainstat.outputs import http
from trainstat.runtime import clock, config

MACHINES, EACH = 128, 8


def stories() -> dict[str, tuple[Report, Report]]:
    """After five minutes of training: a machine with the fault, and one without."""
    fake, told = SimpleNamespace(now=0.0), {}
    with patch.object(clock, "wall", lambda: 1_800_000_000 + fake.now):
        (run := spread(fake, ahead=(0, 0), each=EACH)).train(300)
        for rank in run.ranks[:EACH]:
            rank.work["backward"] = 0.1
        run.train(60)
        told["slow"] = run.history.report("node0"), run.history.report("node1")
        hang(run, *range(EACH))
        run.stall(60)
        told["hung"] = run.history.report("node0"), run.history.report("node1")
    return told


def as_machine(made: Report, index: int, size: int) -> Report:
    def own(ranks: tuple) -> tuple:
        host = f"node{index}"
        return tuple(replace(x, rank=str(index * EACH + i), host=host) for i, x in enumerate(ranks))

    [part] = made.parts
    facts = tuple(replace(rank, world_size=size) for rank in own(part.latest.ranks))
    run = replace(part.run, ranks=own(part.run.ranks), world_size=size)
    return replace(made, parts=(replace(part, run=run, latest=Moment(made.time, facts)),))


def cluster(odd: Report, usual: Report, machines: int, faulty: int) -> list[Report]:
    size = machines * EACH
    return [as_machine(odd if index < faulty else usual, index, size) for index in range(machines)]


def judging(story: str, odd: Report, usual: Report) -> Row:
    def ranks(machines: int) -> list[Facts]:
        made = cluster(odd, usual, machines, machines // 4)
        return [rank for each in made for rank in each.parts[0].latest.ranks]

    def once(facts: list[Facts]) -> None:
        assert len(judge(Job("job", facts, odd.time))) == len(facts) // EACH // 4

    big, small = interleaved(partial(once, ranks(1280)), partial(once, ranks(128)), rounds=7)
    work = f"Judge 10,240 ranks, a quarter of them {story}"
    peer = f"a tenth of it: {show(small)}"
    return Row(work, show(big), peer, f"{big / small:.1f}×", "1 s", big < 1)


def asking(odd: Report, usual: Report) -> Row:
    def status(sources: list[str]) -> float:
        began = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-m", "trainstat", "status", *sources])
        assert b"Each of the 8 ranks on node0" in said
        return time.perf_counter() - began

    with ExitStack() as stack:
        urls, endpoint = [], config.endpoint(port=0)
        for made in cluster(odd, usual, MACHINES, 1):
            routes = {"/report.json": lambda _, made=made: (msgspec.json.encode(made), "")}
            server = http.HttpServer(http.listen(endpoint), endpoint, routes)
            urls.append(endpoint.url(stack.enter_context(closing(server)).port))
        times = [(status(urls), status(urls[:2])) for _ in range(5)]
    many, two = map(statistics.median, zip(*times, strict=True))
    work = f"`trainstat status` over {MACHINES} machines into a pipe, start-up included"
    return Row(work, show(many), f"over two: {show(two)}", f"{many / two:.1f}×", "3 s", many < 3)


def rows(folder: Path) -> Iterator[Row]:
    told = stories()
    for story, reports in told.items():
        yield judging(story, *reports)
    yield asking(*told["hung"])
