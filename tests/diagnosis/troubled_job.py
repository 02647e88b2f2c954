"""A PyTorch job that knows nothing of trainstat, and has one kind of trouble after a few steps.

Usage: troubled_job.py [alone,]TROUBLE FILE. Of several ranks, rank 1 has it.
"""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

TROUBLE, FOLDER = sys.argv[1].removeprefix("alone,"), Path(sys.argv[2]).parent
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
IS_CULPRIT = min(1, SIZE - 1) == RANK
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if index == 20 and TROUBLE == "worker_killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 20 and TROUBLE == "worker_raises":
            raise KeyError("label")
        if index == 20 and TROUBLE == "worker_bus_error":
            time.sleep(3)  # until the loop waits, or PyTorch may not learn of the signal
            os.kill(os.getpid(), signal.SIGBUS)
        return torch.ones(2**21 if index >= 20 and TROUBLE == "large_batches" else 8)


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        torch.ones(200, 200).matrix_exp()


def share_a_core():
    """Politely, so that only this rank suffers."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.nice(10)
    return [subprocess.Popen([sys.executable, "-IS", "-c", SPIN]) for _ in range(4)]


def trouble():
    if TROUBLE == "save":
        torch.save(torch.ones(2**21), FOLDER / "small" / "model.pt")
    elif TROUBLE == "save_where_writes_fail":
        torch.save(torch.ones(2**21), FOLDER / "model.pt")
    elif TROUBLE == "log":
        (FOLDER / "small" / "log").write_bytes(bytes(2**23))
    elif TROUBLE == "allocate":
        torch.empty(2**60, dtype=torch.uint8)
    elif TROUBLE == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif TROUBLE == "other_collective":
        dist.broadcast(torch.ones(1), 0, async_op=True).wait()
    elif TROUBLE == "late":
        time.sleep(600)


if SIZE > 1:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    second = dist.new_group()
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
has_worker = TROUBLE.startswith("worker") or TROUBLE == "large_batches"
if IS_CULPRIT and TROUBLE == "shared_core":
    spinners = share_a_core()

for step, batch in enumerate(DataLoader(Data(), 4, num_workers=int(has_worker))):
    model(batch[:, :8]).sum().backward()
    if TROUBLE in ("shared_core", "sleepy"):
        compute(0.04 if TROUBLE == "shared_core" else 0.001)
    time.sleep(0.05 + 0.3 * (IS_CULPRIT and TROUBLE == "sleepy"))
    if IS_CULPRIT and step == 30:
        trouble()
    if SIZE > 1:
        is_astray = IS_CULPRIT and step == 30 and TROUBLE == "other_group"
        dist.all_reduce(model.weight.grad, group=second if is_astray else None)
    optimizer.step()
