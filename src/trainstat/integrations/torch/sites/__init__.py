"""The places in PyTorch that are wrapped, one kind of work a file. Importing declares them."""

from trainstat.integrations.torch.sites import (
    backward,
    checkpoints,
    communication,
    compilation,
    data,
    forward,
    frameworks,
    optimizer,
)

__all__ = [
    "backward",
    "checkpoints",
    "communication",
    "compilation",
    "data",
    "forward",
    "frameworks",
    "optimizer",
]
