"""Batches cut from one tensor, and a compiled model."""

import common
import torch
from torch._dynamo.utils import counters

net, account = torch.compile(common.model(), backend="aot_eager"), common.Account()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
data = common.dataset(100)
for step in range(8):
    account.loss(net, data[torch.randint(100, (4 + step // 4,))]).backward()
    optimizer.step()
    optimizer.zero_grad()
graphs = {name: dict(counters[name]) for name in ("stats", "graph_break", "frames")}
account.report(graphs=graphs)
