"""Learning how this process ends, which Python does not tell its exit handlers.

There is no SIGTERM handler: with one, a rank that hangs in C code ignores the signal.
"""

import _sitebuiltins
import atexit
import functools
import opcode
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from trainstat.model.ending import Ending, of_status
from trainstat.runtime import account, clock, process

_hooks: "_Hooks | None" = None


def at_exit(action: Callable[[Ending], None], abrupt: Callable[[Ending], None]) -> None:
    """Call `action` when the process ends, or `abrupt` at `os._exit`. Later calls do nothing."""
    global _hooks
    if _hooks and _hooks.pid == os.getpid():
        return
    if _hooks is None:  # else a forked child, which has inherited the wrappers
        sys.exit = _Wrapper(sys.exit, _exit)
        os._exit = _Wrapper(os._exit, _abrupt_exit)
        quitter: Any = _sitebuiltins.Quitter  # the built-in `exit` and `quit`
        quitter.__call__ = functools.partialmethod(_Wrapper(quitter.__call__, _exit))
    _hooks = hooks = _Hooks(action, abrupt)
    atexit.register(hooks.run)
    with suppress(RuntimeError):  # the interpreter is shutting down already
        # Before other threads are joined and other exit handlers run, which may take long.
        threading._register_atexit(hooks.note_uncaught)  # type: ignore[attr-defined]
    if process.is_worker():  # a forked worker leaves through `os._exit`, which skips `atexit`
        from multiprocessing.util import Finalize

        Finalize(None, hooks.run, exitpriority=0)


def outcome() -> Ending | None:
    """How the program came out, once it is over and only its exit handlers and threads are left."""
    return _hooks.outcome() if _hooks and _hooks.pid == os.getpid() and _hooks.exiting else None


class _Hooks:
    def __init__(self, action: Callable[[Ending], None], abrupt: Callable[[Ending], None]) -> None:
        self.pid, self.abrupt, self._action = os.getpid(), abrupt, action
        self.top = _top_frame()
        self._earlier = getattr(sys, "last_value", None)
        self.exiting = self._done = False

    def note_uncaught(self) -> None:
        if self.pid == os.getpid():
            self.exiting = not self._done
            account.failing(self._uncaught())

    def run(self) -> None:
        if self.pid == os.getpid() and not self._done:
            outcome, self._done, self.exiting = self.outcome(), True, False
            self.top = self._earlier = None  # or we would delay the freeing of the job's objects
            self._action(outcome)

    def outcome(self) -> Ending:
        now, top = clock.wall(), self.top
        # A spawned worker may have started us while it imported the script, outside that frame.
        if (current := _top_frame()) and _is_bootstrap(current):
            top = current
        if (error := self._uncaught()) is not None:
            return account.of_error(error)
        if top and _is_bootstrap(top):
            if (error := sys.exc_info()[1]) is not None:
                return account.of_error(error)
            return account.sign("exit") or of_status(top.f_locals.get("exitcode", 0) % 256, now)
        if hasattr(sys, "ps1"):
            return account.sign("exit") or of_status(0, now)
        if top and opcode.opname[top.f_code.co_code[top.f_lasti]].startswith("RETURN_"):
            return of_status(0, now)
        # A SystemExit has left the script. If it was raised directly, its code is out of reach.
        return account.sign("exit") or Ending("finished", "unknown", "", now)

    def _uncaught(self) -> BaseException | None:
        """The interpreter sets `last_value` when it prints an exception, but so do test runners."""
        error: BaseException | None = getattr(sys, "last_value", None)
        if error is None or error is self._earlier or hasattr(sys, "ps1"):
            return None
        trace = error.__traceback__
        return None if self.top and trace and trace.tb_frame is not self.top else error


def _top_frame() -> FrameType | None:
    """The frame whose end is the end of this process, if we are called from within it."""
    frame = sys._getframe()
    while frame.f_back and not _is_bootstrap(frame):
        frame = frame.f_back
    is_main = frame.f_globals.get("__name__") in ("__main__", "runpy")
    return frame if is_main or _is_bootstrap(frame) else None


def _is_bootstrap(frame: FrameType) -> bool:
    """Whether `multiprocessing` catches a worker's exception here, and keeps its status."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith("multiprocess") and "exitcode" in frame.f_code.co_varnames


class _Wrapper:
    """Stands in for a built-in function: it pickles by name, and does not bind as a method."""

    def __init__(self, function: Callable[..., Any], around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._around = function, around

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._around(self._function, *arguments, **keywords)

    def __reduce__(self) -> str:
        return self._function.__name__

    def __repr__(self) -> str:
        return repr(self._function)


def _exit(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except SystemExit as error:
        with suppress(Exception):
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if caller == "torch.multiprocessing.spawn":  # which so reports an uncaught exception
                account.failing(error.__context__)
            # `multiprocessing` only repeats the status of a worker's own request.
            repeated = caller.startswith("multiprocessing.") and account.sign("exit")
            if threading.current_thread() is threading.main_thread() and not repeated:
                vars(error)["_trainstat"] = _Request(account.of_error(error))
        raise


def _abrupt_exit(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        with suppress(Exception):
            if _hooks and _hooks.pid == os.getpid():
                (status,) = *arguments, *keywords.values()
                _hooks.abrupt(of_status(status % 256, clock.wall()))
    finally:
        function(*arguments, **keywords)


class _Request:
    """A request to exit. It travels on the SystemExit, to learn if the program catches that."""

    def __init__(self, outcome: Ending) -> None:
        self._outcome = outcome
        account.retract("exit")
        account.note("exit", outcome)

    def __del__(self) -> None:
        with suppress(Exception):
            # The interpreter, when it acts on the exception, frees it with no Python code running.
            caller = sys._getframe().f_back
            if caller and not _is_bootstrap(caller) and account.sign("exit") is self._outcome:
                account.retract("exit")

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a pickled SystemExit must load without trainstat
