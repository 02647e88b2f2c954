"""A plain data-parallel training script, for GPUs or CPUs.

Run: torchrun --nproc-per-node 2 examples/train.py, or python examples/train.py
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def batches(samples, rank, ranks):
    inputs = torch.randn(samples, 256)
    data = TensorDataset(inputs, inputs[:, :10].argmax(1))
    return DataLoader(data, batch_size=64, sampler=DistributedSampler(data, ranks, rank))


@torch.no_grad()
def accuracy(network, loader, device):
    network.eval()
    right = sum((network(x.to(device)).argmax(1) == y.to(device)).sum() for x, y in loader)
    network.train()
    return right.item() / len(loader.sampler)


def main(options):
    rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    device = "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{os.getenv('LOCAL_RANK', '0')}")
    torch.manual_seed(0)
    training = batches(options.samples, rank, ranks)
    validation = batches(options.samples // 8, rank, ranks)
    model = network = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
    if ranks > 1:
        distributed.init_process_group("gloo" if device == "cpu" else "nccl")
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for epoch in range(options.epochs):
        training.sampler.set_epoch(epoch)
        for inputs, labels in training:
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        score = accuracy(network, validation, device)
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}, accuracy {score:.1%}", flush=True)
            torch.save(network.state_dict(), options.checkpoint)
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--samples", type=int, default=32768, help="in an epoch, over all ranks")
    parser.add_argument("--checkpoint", default="checkpoint.pt", help="written after each epoch")
    main(parser.parse_args())
