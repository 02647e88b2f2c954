"""PyTorch: phases, the CUDA allocator, the cycle collector, compilation and graph passes."""

# First, because under `trainstat run` this import sets off another, of the modules below.
import torch  # noqa: F401

from trainstat.integrations.torch.monitor import instrument
from trainstat.integrations.torch.passes import freeze, optimize

__all__ = ["freeze", "instrument", "optimize"]
