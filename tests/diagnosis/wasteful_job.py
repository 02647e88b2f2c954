"""A PyTorch job that is slow by design in one way, and writes down what that has cost it.

Usage: wasteful_job.py [alone,]WAY FILE. Its work is sleep, so that many can run at once.
"""

import gc
import json
import os
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

WAY, FILE = sys.argv[1].removeprefix("alone,"), Path(sys.argv[2])
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, WORK, MICROBATCHES = 100, 0.4, 4
IS_PIPELINE = WAY.endswith("stages")
spent, step = [0.0] * STEPS, 0  # in each step, on what differs from way to way


@contextmanager
def timed():
    began = time.monotonic()
    yield
    spent[step] += time.monotonic() - began


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if WAY == "workers":
            with timed():
                time.sleep(0.1)
        # With `buckets`, the length changes too, but alike on all ranks.
        seed = {"uneven": 10 * index + RANK, "buckets": index}.get(WAY)
        return torch.ones(100 if seed is None else random.Random(seed).randint(20, 180), 8)


class Model(nn.Linear):
    def forward(self, x):
        x = x["features"] if isinstance(x, dict) else x
        if IS_PIPELINE:
            share = (0.6, 0.6, 1.8)[RANK] if WAY == "stages" else 1
            time.sleep(share * WORK / MICROBATCHES)
        elif WAY in ("uneven", "buckets"):
            with timed():
                time.sleep(WORK * x.shape[1] / 100)
        else:
            time.sleep(WORK)
        return super().forward(x)


class Slow:
    def __reduce__(self):
        time.sleep(1)
        return int, ()


class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.3)  # as a large heap would hold the collector up


def slow_compiler(graph, inputs):
    time.sleep(1)
    return graph.forward


def pipeline_step(batch):
    for _ in range(MICROBATCHES):
        if RANK:
            dist.recv(batch, RANK - 1)
        output = model(batch)
        if RANK < SIZE - 1:
            sends.append(dist.isend(output.detach(), RANK + 1))
        output.sum().backward()
    while sends:
        sends.pop().wait()
    dist.barrier()


model, sends = Model(8, 8), []
if SIZE > 1:
    dist.init_process_group("gloo")
    model = model if IS_PIPELINE else nn.parallel.DistributedDataParallel(model)
if WAY == "compile":
    torch._dynamo.config.cache_size_limit = STEPS
    compiled = torch.compile(lambda x: x.sin() + 1, backend=slow_compiler, dynamic=False)
    compiled(torch.ones(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
gc.collect()
gc.freeze()

began = time.monotonic()
for step, batch in enumerate(DataLoader(Data())):
    pipeline_step(batch) if IS_PIPELINE else model({"features": batch}).mean().backward()
    optimizer.step()
    if WAY == "saves" and step % 10 == 5 and RANK == 0:
        with timed():
            torch.save(Slow(), FILE.with_suffix(".pt"))
    if WAY == "compile" and step % 10 == 5:
        with timed():
            compiled(torch.ones(step))
    if WAY == "collector" and step % (2 * SIZE) == 2 * RANK:
        with timed():
            Cycle()
            gc.collect()
seconds = time.monotonic() - began

every = [spent] * SIZE
if SIZE > 1:
    dist.all_gather_object(every, spent)
    dist.destroy_process_group()
lost = sum(max(each) - (WAY == "uneven") * sum(each) / SIZE for each in zip(*every, strict=True))
if WAY == "stages":  # with even stages, each microbatch after the first would come this much sooner
    lost = STEPS * (MICROBATCHES - 1) * 0.8 * WORK / MICROBATCHES
if RANK == 0:
    FILE.with_suffix(".truth").write_text(json.dumps(lost / seconds))
