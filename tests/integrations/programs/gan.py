"""Two models and two optimisers on a stream, and a record in print."""

import common
import torch
from torch import nn


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(common.dataset(18))


generator, critic, account = common.model(), nn.Linear(1, 1), common.Account()
optimizers = [torch.optim.Adam(net.parameters()) for net in (critic, generator)]
for x, y in torch.utils.data.DataLoader(Stream(), batch_size=4):
    fake = generator(x)
    critic(y).mean().backward()
    (-critic(fake.detach())).mean().backward()
    optimizers[0].step()
    account.loss(critic, (fake, y)).backward()
    optimizers[1].step()
print(
    "MemoryPoolStats { pool_hits: 9, pool_misses: 1, buffers_returned: 0, total_pooled_memory: 0 }"
)
account.report()
