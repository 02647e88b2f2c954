"""The faults of `--fault`. Each really happens to the rank: none is told to trainstat."""

import time

import numpy as np

from trainstat.demo.graph import Tensors
from trainstat.demo.plan import Plan

STRAGGLE_SECONDS = 0.06
LEAK_BYTES_PER_STEP = 128 * 2**10
LEAK_MAX_BYTES = 768 * 2**20

_leaked: list[bytes] = []


def in_data(plan: Plan, batch: Tensors) -> None:
    if plan.suffers("nan"):
        batch["target"][0] = np.nan  # one bad label, whose gradient then spoils every rank
    if plan.suffers("crash"):
        batch["x"] = batch["x"][:, 1:]  # a column short, so the first matrix product raises


def in_forward(plan: Plan) -> None:
    if plan.suffers("straggler"):
        time.sleep(STRAGGLE_SECONDS)
    if plan.suffers("memory"):
        np.empty(2**60, np.uint8)
    if plan.suffers("leak") and len(_leaked) * LEAK_BYTES_PER_STEP < LEAK_MAX_BYTES:
        _leaked.append(b"x" * LEAK_BYTES_PER_STEP)


def in_backward(plan: Plan) -> None:
    while plan.suffers("hang") and not plan.has_ended():
        time.sleep(0.1)
