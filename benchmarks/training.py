"""An unmodified PyTorch loop: bare, under `trainstat run`, and under TraceML.

The processes take turns of a few steps, which cancels the drift of the machine's speed. Each round
has fresh ones, which averages out the luck of a process's memory layout. trainstat's threads and
the scrapes keep their real pace throughout.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path

import torch

from benchmarks import loop
from benchmarks.harness import Row, interleaved, show
from tests.support import ROOT, free_port, get, wait_for
from tests.support.scrape import scrape
from trainstat.launch import instrumenting

ROUNDS, T_95 = 24, 2.069  # Student's t for ROUNDS - 1 degrees of freedom
TRACEML = ROOT / ".tools/traceml"
# Whether glibc gives the gradients' memory back at each step is chance, and worth 20% of a step.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@contextmanager
def side(folder: Path, prefix: list, *arguments: str, script_first: bool = False, **variables: str):
    """Start `loop.py` behind a command, and give the connection on which it takes orders."""
    with Listener(family="AF_UNIX") as listener:
        own = [listener.address, *arguments]
        command = [*prefix, "--args", *own] if script_first else [*prefix, loop.__file__, *own]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        variables = os.environ | KEEP_MEMORY | variables
        process = subprocess.Popen(command, cwd=folder, env=variables, **quiet)
        with process, listener.accept() as orders:
            yield orders
            orders.send(None)


@contextmanager
def pair(folder: Path):
    """A fresh loop under `trainstat run` and a bare one, with the port of the first."""
    port = free_port()
    run = [sys.executable, "-m", "trainstat", "run", f"--port={port}", "--", sys.executable]
    with side(folder, run) as ours, side(folder, [sys.executable]) as bare:
        yield [ours, bare], port


def one_round(sides: list, port: int, shape: tuple, steps: int, turns: int) -> list[float]:
    """Each side's mean step time. The first side is trainstat's."""
    for orders in sides:
        orders.send(shape)
        orders.send(max(steps, 10))
    for orders in sides:
        orders.recv()
    wait_for(lambda: scrape(port).states() == {"0": "running"})
    times: list[list[float]] = [[] for _ in sides]
    scraped = time.monotonic()
    for _ in range(turns):
        for index in random.sample(range(len(sides)), len(sides)):
            sides[index].send(steps)
            if index == 0 and time.monotonic() > scraped + 1:
                scraped = time.monotonic()
                get(f"http://127.0.0.1:{port}/metrics")
            times[index].append(sides[index].recv())
    assert scrape(port).value("training_samples_total", name="train") > 0
    for orders in sides:
        orders.send(0)
    return [statistics.fmean(own) for own in times]


def overhead(work: str, rounds: list[list[float]], target: float) -> Row:
    shares = [watched / plain - 1 for watched, plain in rounds]
    mean, margin = statistics.fmean(shares), T_95 * statistics.stdev(shares) / ROUNDS**0.5
    watched, plain = map(statistics.fmean, zip(*rounds, strict=True))
    result = f"{mean:+.2%} (95% interval {mean - margin:+.2%} to {mean + margin:+.2%})"
    peer = f"without trainstat: {show(plain)}"
    return Row(work, show(watched), peer, result, f"under {target:.2%}", mean + margin < target)


def beside_traceml(folder: Path) -> Row:
    if not TRACEML.exists():
        install = ["pip", "install", "-q", "--target", TRACEML, "traceml-ai"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    command = [sys.executable, TRACEML / "bin/traceml", "run", loop.__file__, "--mode", "summary"]
    command += [f"--{host}=127.0.0.1" for host in ("aggregator-host", "aggregator-bind-host")]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [f"--aggregator-port={free_port()}"]
    peer = side(folder, command, "traceml", script_first=True, PYTHONPATH=str(TRACEML))
    with peer as traceml:
        rounds = []
        for _ in range(8):
            with pair(folder) as (sides, port):
                rounds.append(one_round([*sides, traceml], port, (32,), 20, 150))
    ours, plain, theirs = map(statistics.fmean, zip(*rounds, strict=True))
    ours, theirs = ours - plain, theirs - plain
    work, result = f"Added to a step of {show(plain)}", f"{ours / theirs:.0%} of it"
    return Row(work, show(ours), f"TraceML: {show(theirs)}", result, "under 50%", ours < theirs / 2)


def start_up() -> Row:
    def python(instrument: bool) -> None:
        variables = instrumenting.environment(True) if instrument else {}
        subprocess.run([sys.executable, "-c", ""], env=os.environ | variables, check=True)

    ours, plain = interleaved(partial(python, True), partial(python, False), rounds=100)
    work, peer = "Starting a Python that never imports torch", f"without trainstat: {show(plain)}"
    return Row(
        work, show(ours), peer, f"{1000 * (ours - plain):+.1f} ms", "5 ms", ours - plain < 5e-3
    )


def rows(folder: Path) -> Iterator[Row]:
    yield start_up()
    torch.set_num_threads(1)
    for width in range(128, 2048, 16):
        steps = loop.steps(width)
        if min(loop.turn(steps, 4) for _ in range(10)) >= 0.0095:
            break
    short, long = [], []
    for _ in range(ROUNDS):
        with pair(folder) as (sides, port):
            short.append(one_round(sides, port, (width,), 2, 120))
            long.append(one_round(sides, port, (width, 0.09), 1, 30))
    yield overhead("A PyTorch step under `trainstat run`, scraped each second", short, 0.01)
    yield overhead("The same with a wait of 90 ms in each step, as for a GPU", long, 0.0025)
    yield beside_traceml(folder)
