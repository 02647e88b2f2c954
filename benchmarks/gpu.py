"""What `trainstat run` adds to a step on a real GPU, by the method of `training.py`."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Row
from benchmarks.training import ROUNDS, fresh, one_round, overhead

# A step that the host bounds, so that all it spends shows, and one that the GPU bounds.
WIDTHS = {"bound by its host": 256, "bound by the GPU": 16384}


def rows(folder: Path) -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    os.environ["BENCH_DEVICE"] = "cuda"
    rounds: dict[str, list[dict[str, float]]] = {kind: [] for kind in WIDTHS}
    for _ in range(ROUNDS):
        with fresh(folder, "run", "bare") as sides:
            for kind, width in WIDTHS.items():
                rounds[kind].append(one_round(sides, (width,), 20, 8))
    for kind in WIDTHS:
        yield overhead(
            f"A step on {torch.cuda.get_device_name()}, {kind}", rounds[kind], "run", 0.01
        )
