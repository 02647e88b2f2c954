"""Gradients from `torch.func`. They may serve a backward pass, or take its place."""

from typing import Any

import torch
from msgspec import Struct

BY_FUNC = "the gradients come from torch.func, with no backward pass"
_MAX_PASSES = 1000  # that may serve one backward pass


class InnerPasses(Struct):
    """Those of `torch.func` since the latest backward pass."""

    counts: dict[float, int] = {}  # by the time of the update before them

    def add(self, inputs: Any, updated: float) -> None:
        """Count a pass for the gradients of `inputs`, if it is one of them."""
        is_tensor = bool(inputs) and isinstance(inputs[0], torch.Tensor)
        if is_tensor and torch._C._functorch.is_functorch_wrapped_tensor(inputs[0]):
            self.counts[updated] = self.counts.get(updated, 0) + 1

    def are_training(self) -> bool:
        return len(self.counts) > 2 or sum(self.counts.values()) > _MAX_PASSES
