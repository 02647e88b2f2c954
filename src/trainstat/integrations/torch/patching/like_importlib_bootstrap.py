"""The wrapper that stands between the program and PyTorch.

A warning names the line so many frames up the stack. Python skips frames whose file has
"importlib" and "_bootstrap" in its name, so this file's name keeps warnings on the program's line.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Returns a token for `After`, or None if this call is of no interest.
Before = Callable[[Args, Kwargs], Any]
# Gets the token, and the call's result or else RAISED or EXHAUSTED.
After = Callable[[Any, Any], None]

RAISED, EXHAUSTED = object(), object()


def wrap(probe: Any, original: Any, before: Before, after: After) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # While Dynamo traces, this is all that it sees, so the graph is the same.
        if is_dynamo_compiling() or not probe.on:
            return original(*args, **kwargs)
        try:
            token = before(args, kwargs)
        except BaseException as error:  # noqa: BLE001
            token = probe.absorb(error)
        if token is None:
            return original(*args, **kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
        except StopIteration:
            result = EXHAUSTED
            raise
        finally:
            try:
                after(token, result)
            except BaseException as error:  # noqa: BLE001
                probe.absorb(error)
        return result

    return wrapper


def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `Module.__call__` does, without its frame."""
    if self._compiled_call_impl is not None:
        return self._compiled_call_impl(*args, **kwargs)
    return self._call_impl(*args, **kwargs)
