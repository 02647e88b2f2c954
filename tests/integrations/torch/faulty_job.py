"""A DDP job with no trainstat in it. Once the file named as the argument exists, rank 1 does as
that says: "hang" in its forward pass, "crash" there, or be "slow" there.
"""

import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

ORDERS = Path(sys.argv[1])


class Model(nn.Linear):
    def forward(self, x):
        fault = ORDERS.read_text() if distributed.get_rank() == 1 and ORDERS.exists() else None
        if fault == "crash":
            raise ValueError("a bad batch")
        # Like a GPU's work, sleeping takes as long on a busy machine as on an idle one.
        time.sleep({"hang": 3600, "slow": 0.8}.get(fault, 0.2))
        return super().forward(x).square().mean()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Model(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(torch.randn(100_000, 4), batch_size=2):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
