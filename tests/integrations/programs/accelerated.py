"""Accelerate's look-ahead and accumulation, with a `break` and skipped batches."""

import common
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
net, account = common.model(), common.Account(accelerator.process_index)
net, optimizer, train, held_out = accelerator.prepare(
    net, torch.optim.SGD(net.parameters(), lr=0.01), common.loader(40), common.loader(8)
)
for epoch, batches in enumerate([accelerator.skip_first_batches(train, 2), train, train]):
    for batch in batches:
        with accelerator.accumulate(net):
            accelerator.backward(account.loss(net, batch))
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 2:
            break
    account.evaluate(net, held_out)
account.report(processes=accelerator.num_processes)
accelerator.end_training()
