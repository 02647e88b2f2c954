"""Work outside `jit`, as in an evaluation, is progress too. Polling a flag is not.

Most `jnp` functions run wholly in C++, where only the hook behind `jax_debug_nans` sees them.
JAX calls that after every compiled program, so it is set only while no steps are made.
"""

from typing import Any

import jax
import numpy as np
from jax._src import api, core

from trainstat.fold.events import Progressed
from trainstat.integrations.jax import device, monitor
from trainstat.integrations.jax.wrapping import after, guarded
from trainstat.runtime import clock
from trainstat.tracking.threads import POLL_SECONDS, local

_MAX_FLAGS = 1024  # in one vector


def install() -> None:
    after(core.EvalTrace, "process_primitive", lambda result, *given: _ran(result, given[2]))
    device.on_idle = _listen


def _ran(result: Any, args: Any) -> None:
    thread, now = local.thread, clock.monotonic()
    is_due = now > thread.word[thread.slot] + POLL_SECONDS
    if is_due and (watcher := monitor.current) and any(map(_is_data, (result, *args))):
        thread.record(Progressed(now, thread.serial), watcher.log.channels)


def _is_data(value: Any) -> bool:
    is_array = isinstance(value, (jax.Array, np.ndarray))
    return is_array and (value.ndim > 1 or value.size > _MAX_FLAGS)


_hook = guarded(lambda function, args, kwargs, result: _ran(result, args))


def _listen(is_idle: bool) -> None:
    if api._post_hook_state.get_global() in (None, _hook):
        api._post_hook_state.set_global(_hook if is_idle else None)
