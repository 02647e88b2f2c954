"""The loss as the script means it, from the output that `losses` has picked."""

from typing import Any

import jax

from trainstat.integrations.jax.device import on_host
from trainstat.integrations.jax.programs import Program

_MAX_ROUNDING = 0.01  # of a loss that is read from a running total


def read(program: Program, output: Any, total: Any, passes: int) -> float | None:
    """`total` is what the loss was added to, and an update takes `passes` backward passes.

    Several losses are those of whole steps in a `scan`, or of a step's micro-batches or devices.
    """
    losses = on_host(output)
    if losses.size > 1:
        losses = losses[..., -1].mean() if (program.updates or 0) > 1 else losses.mean()
    total = float(on_host(total) if isinstance(total, jax.Array) else total)
    loss: float = losses.item() - total
    precision = float(jax.numpy.finfo(output.dtype).eps)  # type: ignore[no-untyped-call]
    if abs(total) * precision > abs(loss) * _MAX_ROUNDING:
        return None
    return loss * passes if passes == round(program.divisor, 3) else loss
