"""A healthy DDP job in which rank 0 is once very slow, where its first argument says."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

SLOW, SECONDS = sys.argv[1], 45


class SlowToSave:
    def __reduce__(self):
        time.sleep(SECONDS)
        return int, ()


def slow_compiler(graph, inputs):
    time.sleep(SECONDS)
    return graph.forward


torch.manual_seed(0)
dist.init_process_group("gloo")
is_slow = dist.get_rank() == 0
time.sleep(SECONDS * (is_slow and SLOW == "start"))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(torch.rand(240, 8), 4)):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.05)
    if is_slow and step == 40 and SLOW == "evaluation":
        with torch.no_grad():
            for each in DataLoader(torch.ones(2 * SECONDS, 8)):
                model.module.eval()(each)
                time.sleep(0.5)
        model.train()
    elif is_slow and step == 40 and SLOW == "checkpoint":
        torch.save(SlowToSave(), Path(sys.argv[2]).with_suffix(".pt"))
    elif is_slow and step == 40 and SLOW == "compilation":
        torch.compile(lambda x: x.sin() + 1, backend=slow_compiler)(batch)
sys.stdout.write(f"weights {model.module.weight.tolist()}\n")
dist.destroy_process_group()
