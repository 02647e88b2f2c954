"""An unmodified PyTorch loop: bare, under this trainstat and its last release, and under TraceML.

The processes take turns of a few steps, which cancels the drift of the machine's speed. Each round
has fresh ones, and several models in each, which averages out the luck of memory layout.
trainstat's threads keep their real pace, and a side is scraped for each second of its own steps.
"""

import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path

from benchmarks import loop
from benchmarks.harness import Row, interleaved, show
from tests.fold.script import Script
from tests.support import ROOT, free_port, get, wait_for
from tests.support.scrape import scrape
from trainstat.fold.state import State
from trainstat.fold.totals import Ledger, Totals
from trainstat.launch import instrumenting

ROUNDS, T_95 = 24, 2.069  # Student's t for ROUNDS - 1 degrees of freedom
MODELS = 3  # in a round
# Steps in a turn, and turns. A process that has just woken is colder than one in a real job: what
# trainstat adds to its first step is more than twice what it adds to its tenth.
TURNS = 25, 4
STEP = 0.012  # seconds, that the targets are for
RELEASE, COMMIT = "0.2.0", "5ac064c"
VARIANTS = {
    "varied": "The short step with a keyword argument, a loss module and two batch sizes in turn",
    "ddp": "The short step under DDP, with one rank",  # last, since its process group stays
}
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
def fresh(folder: Path, *kinds: str):
    """A new process of each kind, as its connection and its port."""
    with ExitStack() as stack:
        sides = {}
        for kind in kinds:
            port = None if kind == "bare" else free_port()
            run = [sys.executable, "-m", "trainstat", "run", "--"] * (kind in ("run", RELEASE))
            variables = {"TRAINSTAT_PORT": str(port)} if port else {}
            variables |= {"PYTHONPATH": str(folder / "src")} if kind == RELEASE else {}
            orders = stack.enter_context(side(folder, [*run, sys.executable], kind, **variables))
            sides[kind] = orders, port
        yield sides


def one_round(sides: dict, shape: tuple, steps: int, turns: int, *, in_lulls: bool = False) -> dict:
    """Each side's mean step time. `in_lulls`: its thread folds during its own backward passes."""
    for orders, _ in sides.values():
        orders.send(shape)
        orders.send(max(steps, 10))
    for orders, port in sides.values():
        orders.recv()
        wait_for(lambda port=port: not port or scrape(port).states() == {"0": "running"})
    times: dict[str, list[float]] = {kind: [] for kind in sides}
    unscraped = {kind: random.random() for kind in sides}  # seconds of the side's own steps
    for _ in range(turns):
        for kind in random.sample([*sides], len(sides)):
            orders, port = sides[kind]
            orders.send(steps)
            if port and unscraped[kind] >= 1:
                unscraped[kind] -= 1
                get(f"http://127.0.0.1:{port}/metrics")
            times[kind].append(orders.recv())
            unscraped[kind] += steps * times[kind][-1]
    for orders, port in sides.values():
        assert not port or scrape(port).value("training_samples_total", name="train") > 0
        orders.send(0)
    # Else a side is mostly idle when its thread folds, which in a real job would hold up a step.
    missed = 0 if in_lulls else folding() * (1 - 1 / len(sides))
    return {
        k: statistics.fmean(own) + missed * (k in ("run", "explicit")) for k, own in times.items()
    }


def resized(width: int, seconds: float, wanted: float) -> int:
    """The width for a step of the wanted time, if this one took `seconds`."""
    return 16 * round(width * (wanted / seconds) ** 0.5 / 16)


def width_for(seconds: float, orders) -> int:
    """In a side's process, since malloc's settings matter."""
    width = 512
    for _ in range(4):
        width = resized(
            width, one_round({"bare": (orders, None)}, (width,), *TURNS)["bare"], seconds
        )
    return width


def over_models(measure: Callable[[], dict]) -> dict[str, float]:
    times = [measure() for _ in range(MODELS)]
    return {kind: statistics.fmean(each[kind] for each in times) for kind in times[0]}


def folding() -> float:
    """The seconds that the fold takes for each step, over a second's worth of unlike ones."""
    (script := Script()).train([64, 63] * 40)
    empty = Totals(Ledger(State.at_birth(0.0)))
    return interleaved(partial(empty.fold, script.events), rounds=10)[0] / 80


def added(rounds: list[dict[str, float]], kind: str) -> tuple[float, float, str]:
    """The mean share that a side adds, the top of its 95% interval, and both in words."""
    shares = [times[kind] / times["bare"] - 1 for times in rounds]
    mean, margin = statistics.fmean(shares), T_95 * statistics.stdev(shares) / len(shares) ** 0.5
    return (
        mean,
        mean + margin,
        f"{mean:+.2%} (95% interval {mean - margin:+.2%} to {mean + margin:+.2%})",
    )


def overhead(work: str, rounds: list[dict[str, float]], kind: str, target: float) -> Row:
    ours, bare = (show(statistics.fmean(times[k] for times in rounds)) for k in (kind, "bare"))
    _, most, result = added(rounds, kind)
    return Row(
        work, ours, f"without trainstat: {bare}", result, f"under {target:.2%}", most < target
    )


def beside_release(rounds: dict[str, list]) -> Row:
    (ours, _, _), (theirs, _, words) = (added(rounds[kind], kind) for kind in ("run", RELEASE))
    work, result = "What `trainstat run` adds to the short step", f"{ours / theirs:.0%} of it"
    return Row(work, f"{ours:+.2%}", f"{RELEASE}: {words}", result, "a third", ours <= theirs / 3)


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
            with fresh(folder, "run", "bare") as sides:
                sides["traceml"] = traceml, None
                rounds.append(one_round(sides, (32,), 20, 100, in_lulls=True))
    ours, plain, theirs = (statistics.fmean(times[kind] for times in rounds) for kind in rounds[0])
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
    with fresh(folder, "bare") as sides:
        width = width_for(STEP, sides["bare"][0])
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, "src"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        with fresh(folder, "run", "bare", "explicit", RELEASE) as sides:
            # In pairs: work that is done once a second weighs more, the longer a side is idle.
            pairs = {kind: {kind: sides[kind], "bare": sides["bare"]} for kind in sides}
            for kind in random.sample(("run", "explicit", RELEASE), 3):
                short = partial(one_round, pairs[kind], (width,), *TURNS, in_lulls=True)
                rounds[kind].append(over_models(short))
            rounds["long"].append(one_round(pairs["run"], (width, 0.092), 1, 30))
            for variant in VARIANTS:
                shape = width, 0, variant
                rounds[variant].append(one_round(pairs["run"], shape, *TURNS, in_lulls=True))
        width = resized(width, rounds["run"][-1]["bare"], STEP)  # the machine's speed drifts
    for work, name, kind, target in (
        ("A PyTorch step under `trainstat run`, scraped each second", "run", "run", 0.01),
        ("The same with `start`, `instrument` and `track`", "explicit", "explicit", 0.01),
        ("Under `trainstat run` with a wait of 92 ms, as for a GPU", "long", "run", 0.0025),
    ):
        yield overhead(work, rounds[name], kind, target)
    for variant, work in VARIANTS.items():
        yield overhead(work, rounds[variant], "run", 1)._replace(target="", met=None)
    yield beside_release(rounds)
    yield beside_traceml(folder)
