"""Keeping our own functions away from `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch

Action = Callable[..., None]


def never_compiled(action: Action, otherwise: Callable[[Action], Action]) -> Action:
    """Have `action` run as plain Python when it is called in the middle of compiled code.

    Dynamo would take it for the user's next frame and compile it. Unlike `torch.compiler.disable`
    this imports nothing and breaks no graph, but it is private: without it, `otherwise` is applied.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):
            return _skipped(action, frames.skip_code, frames.set_eval_frame)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(action.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return otherwise(action)
    return action


def _skipped(action: Action, skip_code: Any, set_eval_frame: Any) -> Action:
    """Older versions can skip one frame, but not the frames that it calls."""

    def skipped(*arguments: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            dynamo = set_eval_frame(None)
            try:
                action(*arguments)
            finally:
                set_eval_frame(dynamo)

    skip_code(skipped.__code__)
    return skipped
