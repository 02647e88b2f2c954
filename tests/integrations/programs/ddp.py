"""DDP or FSDP2: under a launcher, or with no variables at all by `mp.spawn` or by hand."""

import gc
import os
import sys
import threading
import time

import common
import torch
from torch import distributed


def train(rank, how):
    if how == "spawn":
        # Rank 1 collects its garbage and reports before anything has told it its rank.
        time.sleep(0 if rank else 2.5)
        threading.Timer(0.5, gc.collect).start()
        distributed.init_process_group(
            "gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2
        )
    else:
        distributed.init_process_group("gloo")
    net, account = common.model(), common.Account(distributed.get_rank())
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(net[0]), fully_shard(net)
    else:
        net = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    sampler = torch.utils.data.DistributedSampler(common.dataset(44))
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in common.loader(44, sampler=sampler):
            account.loss(net, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        if how != "fsdp" and account.rank == 0:
            account.evaluate(net.module, common.loader(7))
            torch.save(net.state_dict(), "saved.pt")
        distributed.barrier()
    account.report()
    distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(train, args=("spawn",), nprocs=2)
    elif sys.argv[1] == "rank":
        train(int(sys.argv[2]), "spawn")
    else:
        train(None, sys.argv[1])
