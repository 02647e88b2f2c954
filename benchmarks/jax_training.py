"""An unmodified JAX loop, bare and under `trainstat run`, taking turns as in `training.py`."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.training import (
    ROUNDS,
    TURNS,
    one_round,
    over_models,
    overhead,
    resized,
    side,
    width_for,
)
from tests.support import free_port

LOOP = [sys.executable, str(Path(__file__).with_name("jax_loop.py"))]
RUN = [sys.executable, "-m", "trainstat", "run", "--"]
STEP = 0.01  # seconds


def rows(folder: Path) -> Iterator[Row]:
    # XLA computes on one thread, as PyTorch does in its benchmark.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", PJRT_NPROC="1")
    with side(folder, LOOP) as bare:
        width = width_for(STEP, bare)
    rounds = []
    for _ in range(ROUNDS):
        port = free_port()
        with side(folder, RUN + LOOP, TRAINSTAT_PORT=str(port)) as run, side(folder, LOOP) as bare:
            sides = {"run": (run, port), "bare": (bare, None)}
            rounds.append(over_models(partial(one_round, sides, (width,), *TURNS)))
        width = resized(width, rounds[-1]["bare"], STEP)
    yield overhead("A JAX step under `trainstat run`, scraped each second", rounds, "run", 0.01)
