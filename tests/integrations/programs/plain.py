"""Workers, a peek, GradScaler, accumulation, validation within an epoch, and a failure."""

import sys

import common
import torch

if __name__ == "__main__":
    net, account, scaler = common.model(), common.Account(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(net.parameters())
    train = common.loader(22, shuffle=True, num_workers=1, multiprocessing_context="fork")
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True}
    held_out = common.loader(7, num_workers=1, **spawned)
    print(next(iter(train))[0].shape)
    for _ in range(2):
        for index, batch in enumerate(train):
            scaler.scale(account.loss(net, batch) / 2).backward()
            if index % 2:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if index == 3:
                account.evaluate(net, held_out)
    torch.save({"model": net, "optimizer": optimizer.state_dict(), "loader": train}, "saved.pt")
    account.report()
    sys.exit(3)
