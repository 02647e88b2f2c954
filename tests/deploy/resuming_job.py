"""A DDP job that hangs in its first attempt, and writes down when it did what."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

FOLDER, STEPS, HANGS_AT = Path(sys.argv[1]), 150, 130
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first = torch.load(FOLDER / "saved.pt") if (FOLDER / "saved.pt").exists() else 0

with open(FOLDER / f"steps-{dist.get_rank()}", "a", buffering=1) as log:
    for step, batch in enumerate(DataLoader(torch.ones(STEPS - first, 8)), first):
        began = time.time()
        loss = model(batch).sum()
        time.sleep(0.2)
        if (dist.get_rank(), step, os.environ.get("SLURM_RESTART_COUNT")) == (1, HANGS_AT, None):
            time.sleep(3600)  # the hang
        loss.backward()
        optimizer.step()
        print(step, began, time.time(), file=log)
        if step == 79 and dist.get_rank() == 0:
            torch.save(step + 1, FOLDER / "saved.pt")
dist.destroy_process_group()
