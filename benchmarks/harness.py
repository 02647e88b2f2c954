"""Timing things side by side, and reporting the result."""

import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import trainstat
from tests.support.examples import ALL

logging.getLogger("trainstat").setLevel(logging.WARNING)  # no start-up line among the rows


class Row(NamedTuple):
    work: str
    ours: str
    peer: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        return f"| {' | '.join((*self[:5], verdict))} |"


def interleaved(*works: Callable[[], object], rounds: int) -> list[float]:
    """Each work's median seconds. They take turns, so a slow spell of the machine hits all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, own in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]  # the first round warms up


def show(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("μs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def faster(work: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    ratio = theirs / ours
    result = f"{ratio:.1f}× faster"
    return Row(work, show(ours), f"{peer}: {show(theirs)}", result, f"{target:g}×", ratio >= target)


def resident_mib(pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def typical_rank(registry: trainstat.Registry) -> trainstat.Registry:
    """Give `registry` all five stats types and a loop."""
    for stats in ALL:
        registry.record(stats)
    for _ in registry.track(range(3), samples=32):
        pass
    return registry


@contextmanager
def background(function: Callable[..., None], *arguments: object) -> Iterator[int]:
    """Run a module's function in a fresh process, which then idles until the block ends."""
    call = f"{function.__module__}.{function.__name__}(*{arguments!r})"
    code = f"import sys, {function.__module__}; {call}; print(flush=True); sys.stdin.read()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as process:
        if not process.stdout.readline():
            raise RuntimeError(f"{call} failed")
        yield process.pid
