"""The parts of a training job, each of which spends a known time in its phase."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.scrape import collect

# For an injected clock. Each is a digit of its own, so that a sum shows what went into it.
SECONDS = {"data": 1, "forward": 10, "backward": 100, "optimizer": 1000, "other": 10**4}
SECONDS |= {"checkpoint": 10**5, "compile": 10**6}


def phases():
    found = collect().by("phase", "rank_phase_seconds_total")
    return {phase: seconds for phase, seconds in found.items() if seconds}


class Parts:
    def __init__(self, spend):
        self.spend = spend

    def loader(self, batches):
        def collate(rows):
            self.spend("data")
            return torch.stack(rows)

        return DataLoader([torch.ones(3)] * (2 * batches), 2, collate_fn=collate)

    def model(parts):
        class Model(nn.Linear):
            def forward(self, x):
                parts.spend("forward")
                y = super().forward(x) * 1
                if y.requires_grad:
                    y.register_hook(lambda _: parts.spend("backward"))
                return y

        return Model(3, 1)

    def optimizer(parts, model):
        class Optimizer(torch.optim.Optimizer):
            def step(self, closure=None):
                loss = closure and closure()
                parts.spend("optimizer")
                return loss

        return Optimizer(model.parameters(), {"lr": 0.5})

    def saved(parts):
        class Saved:
            def __reduce__(self):
                parts.spend("checkpoint")
                return dict, ()

        return Saved()
