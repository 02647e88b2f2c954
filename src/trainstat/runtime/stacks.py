"""Stacks and tracebacks as files, lines and functions. No variable and no source is read."""

import gc
import os
import sys
from collections.abc import Iterable
from traceback import walk_stack, walk_tb
from types import FrameType

from trainstat.model.stack import Frame, Stack

MAX_FRAMES = 64  # the innermost
MAX_TEXT = 500

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = f"{_OURS}demo{os.sep}"
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


def of_thread(ident: int | None) -> Stack | None:
    """Where another thread stands now; None if it has ended."""
    # `_current_frames` holds a lock of the interpreter's while it allocates. If that starts a
    # collection, and a callback or finaliser lets another thread run, Python 3.11 deadlocks.
    collecting = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(ident or 0)
        places = _places(walk_stack(frame)) if frame else None
    finally:
        if collecting:
            gc.enable()
    return Stack(_frames(places[::-1])) if places else None


def of_error(error: BaseException) -> Stack:
    # Not `str(error)`, which would run the job's code.
    message = " ".join(text for text in error.args if type(text) is str)
    frames = _frames(_places(walk_tb(error.__traceback__)))
    return Stack(frames, _text(type(error).__name__), _text(message.strip()) or None)


def _places(walk: Iterable[tuple[FrameType, int | None]]) -> list[tuple[str, int, str]]:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk]


def _frames(places: list[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Without trainstat's own wrappers."""
    shown = [p for p in places if not p[0].startswith(_OURS) or p[0].startswith(_DEMO)]
    return tuple(
        Frame(_text(file), line, _text(function), _is_library(file))
        for file, line, function in shown[-MAX_FRAMES:]
    )


def _is_library(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return (installed or file.startswith(_STANDARD)) and not file.startswith(_DEMO)


def _text(text: str) -> str:
    """File names can hold lone surrogates, which UTF-8 cannot."""
    return text[:MAX_TEXT].encode(errors="backslashreplace").decode()
