"""The wrappers for what happens around a step. Importing them declares their probes."""

from trainstat.integrations.torch.around import (  # noqa: F401
    checkpoints,
    communication,
    compilation,
    frameworks,
    launchers,
    parallelism,
)
