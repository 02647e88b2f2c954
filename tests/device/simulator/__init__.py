"""An asynchronous CUDA device with NCCL, simulated beneath a CPU build of PyTorch.

Usage: python -m tests.device.simulator SCRIPT [ARGUMENT ...], or call `install()`.

Values are computed at once on the CPU. Time is the device's: `torch.cuda._sleep` takes a second
for 1e9 cycles, a collective ends when all members have reached it, and all else takes no time.

SIMULATOR_TRUTH     a folder, in which each rank keeps `<rank>.json` (see `truth.py`)
SIMULATOR_QUEUE     the slots in a stream's launch queue (1024)
SIMULATOR_HOLD_GIL  1: a launch holds the GIL while it waits for a slot
SIMULATOR_RECORDER  opt-in: the flight recorder is off unless it is given a size, as before 2.11
"""

import functools


@functools.cache
def install():
    from . import autograd, cuda, graphs, nccl, tensors, truth

    for part in (cuda, graphs, tensors, autograd, nccl, truth):
        part.install()
