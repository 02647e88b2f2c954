"""A callback for Lightning's Trainer."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from trainstat.integrations.lightning_hooks import Hooks

# Lightning is published under two names, and a Trainer accepts only the callbacks of its own.
if TYPE_CHECKING or (
    "lightning.pytorch" in sys.modules
    or not find_spec("pytorch_lightning")
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["TrainstatCallback"]


class TrainstatCallback(Hooks, Callback):
    """Measures the loops "train", "eval", "test" and "predict", and all that `instrument` does.

    `samples` and `tokens` are as for `trainstat.track`.
    """
