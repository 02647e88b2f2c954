"""DDP for a number of epochs, or slowly until a file named `stop` appears."""

import itertools
import os
import sys
import time

import common
import torch
from torch import distributed

distributed.init_process_group("gloo")
epochs = int(sys.argv[1]) if sys.argv[1:] else None
account = common.Account(distributed.get_rank())
net = torch.nn.parallel.DistributedDataParallel(common.model())
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
sampler = torch.utils.data.DistributedSampler(common.dataset(240))
for epoch in itertools.count(1):
    sampler.set_epoch(epoch)
    for batch in common.loader(240, sampler=sampler):
        account.loss(net, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0 if epochs else 0.1)
    stop = torch.tensor(float(epoch == epochs or os.path.exists("stop")))
    distributed.all_reduce(stop)
    if stop:
        break
with open(f"result{account.rank}", "w") as result:
    print(epoch, account.samples["train"], *map(float.hex, account.losses), file=result)
common.let_gloo_finish()
distributed.destroy_process_group()
