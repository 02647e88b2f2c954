"""An unmodified PyTorch loop that trains when it is told to, and says how long that took.

`python loop.py SOCKET [traceml | explicit]`
"""

import itertools
import os
import sys
import time
from contextlib import nullcontext
from multiprocessing.connection import Client

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def steps(width, wait=0.0, variant=None, how=None):
    is_varied = variant == "varied"
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*layers, nn.Linear(width, 1)).to(DEVICE)
    if variant == "ddp":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(6400, width), torch.randn(6400, 1)), 64)
    if how == "explicit":
        import trainstat
        from trainstat.integrations.torch import instrument

        trainstat.start()
        instrument(model, name="train")
        loader = trainstat.track(loader, name="train")
    if traced := how == "traceml":
        import traceml_ai as traceml

        traceml.init()
    criterion = nn.MSELoss()
    while True:
        for number, (x, y) in enumerate(loader):
            if is_varied:  # so that no step is like the one before
                x, y = x[number % 2 :], y[number % 2 :]
            if DEVICE != "cpu":
                x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)
            with traceml.trace_step(model) if traced else nullcontext():
                optimizer.zero_grad()
                if is_varied:
                    criterion(model(input=x), y).backward()
                else:
                    nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            if wait:
                time.sleep(wait)
            yield


def turn(loop, count):
    started = time.perf_counter()
    for _ in itertools.islice(loop, count):
        pass
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Client(sys.argv[1]) as orders:
        loops = []  # the old ones stay, so that each gets other memory
        while shape := orders.recv():
            loops.append(loop := steps(*shape, how=(sys.argv[2:] or [None])[0]))
            while count := orders.recv():
                orders.send(turn(loop, count))
