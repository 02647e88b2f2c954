"""PyTorch: phases, the CUDA allocator, the cycle collector, compilation and graph passes."""

# First, because under `trainstat run` this import sets off another, of the modules below.
import torch  # noqa: F401

from trainstat.integrations.torch.graphs.passes import freeze, optimize
from trainstat.integrations.torch.monitor import instrument

__all__ = ["freeze", "instrument", "optimize"]
