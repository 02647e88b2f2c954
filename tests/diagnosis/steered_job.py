"""A PyTorch job that knows nothing of trainstat. It has the faults that a file lists just now.

Usage: steered_job.py ddp|fsdp|pipeline|alone FILE. The file holds words such as `hang:2:backward`:
a fault, the rank or `all`, and a place. The job mostly sleeps, so that many can run at once.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

KIND, ORDERS = sys.argv[1], Path(sys.argv[2])
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LAST = SIZE - 1
kept, step = [], 0


def has(fault, place=""):
    words = ORDERS.read_text().split()
    return any(f"{fault}:{rank}:{place}".rstrip(":") in words for rank in (RANK, "all"))


def visit(place, seconds=0.0):
    while has("hang", place):
        time.sleep(0.5)
    if has("raise", place):
        raise ValueError("a bad batch")
    if has("kill", place):
        os.kill(os.getpid(), signal.SIGKILL)
    taking_turns = has("turns", place) and step % SIZE == RANK
    time.sleep(seconds + 0.4 * (has("slow", place) or taking_turns) + 45 * has("crawl", place))


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        visit("forward", 0.1 + 0.1 * RANK * (KIND == "pipeline"))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        visit("backward", 0.1)
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return Work.apply(self.layer(x))


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * 12

    def __getitem__(self, index):
        if index % 4 == 0:
            visit("data")
        return torch.ones(8)


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


def loss_of(output):
    return output.square().mean() * (float("nan") if has("nan") else 1.0)


def pipeline_step(batch):
    if RANK:
        dist.recv(batch, RANK - 1)
    output = model(batch.requires_grad_())
    if RANK == LAST:
        loss_of(output).backward()
    else:
        dist.send(output.detach(), RANK + 1)
        dist.recv(gradient := torch.empty_like(output), RANK + 1)
        output.backward(gradient)
    if RANK:
        dist.send(batch.grad, RANK - 1)


visit("launch")
if KIND != "alone":
    dist.init_process_group("gloo")
visit("startup")
model, judge = Model(), Model().eval()
if KIND == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif KIND == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (SIZE,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = DataLoader(Data(), batch_size=4)

while True:
    for batch in loader:
        optimizer.zero_grad()
        pipeline_step(batch) if KIND == "pipeline" else loss_of(model(batch)).backward()
        optimizer.step()
        step += 1
        if has("leak") or step < 20:  # the first steps fill a cache
            kept.append(b"x" * 2**20)
        if has("save") and step % 2:
            torch.save(SlowToSave(), ORDERS.with_suffix(".pt"))
    visit("between")
    while has("evaluate"):
        with torch.no_grad():
            for batch in DataLoader(torch.ones(8, 8), batch_size=4):
                judge(batch)
