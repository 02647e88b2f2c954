"""Stacks and tracebacks as files, lines and functions. No variable and no source is read."""

import gc
import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from traceback import walk_stack, walk_tb
from types import FrameType

from trainstat.model.stack import Frame, Stack

MAX_FRAMES = 64  # the innermost
MAX_TEXT = 500

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = f"{_OURS}demo{os.sep}"
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
# How PyTorch passes on the exception of a loader's worker: as the text of a new one.
_PASSED_ON = re.compile(r"Caught (\S+) in [^\n]*\nOriginal (Traceback .*)", re.DOTALL)
_PRINTED_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_PRINTED_MESSAGE = re.compile(r"\n[\w.<>]+: (.*)", re.DOTALL)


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


def own_place() -> str:
    """The innermost line of the job's own code on this thread, such as `model.py:88`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _own_name(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_own_name(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@lru_cache(1024)
def _own_name(file: str) -> str:
    return "" if file.startswith(_OURS) or _is_library(file) else _text(os.path.basename(file))


def of_error(error: BaseException) -> Stack:
    kind, message = type(error).__name__, _message(error)
    places = _places(walk_tb(error.__traceback__))
    if passed_on := _PASSED_ON.match(message):
        kind, printed = passed_on[1], passed_on[2].rpartition("Traceback (most recent call")[2]
        places += [(file, int(line), name) for file, line, name in _PRINTED_FRAME.findall(printed)]
        message = "".join(_PRINTED_MESSAGE.findall(printed))
    phase = vars(error).get("_trainstat_phase")
    return Stack(_frames(places), _text(kind), _text(message.strip()) or None, phase)


def _message(error: BaseException) -> str:
    """As Python prints it, unless that would run the job's own code or read a tensor."""
    code = getattr(type(error).__str__, "__code__", None)
    packages = {type(argument).__module__.partition(".")[0] for argument in error.args}
    is_plain = packages <= {*sys.stdlib_module_names, "numpy"} and not isinstance(error, SystemExit)
    if is_plain and (code is None or _is_library(code.co_filename)):
        return str(error)
    return " ".join(text for text in error.args if isinstance(text, str))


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
