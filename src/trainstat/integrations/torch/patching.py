"""Wrapping a framework's functions so that neither the job nor `torch.compile` can tell."""

import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainstat.integrations.torch.dynamo import has_compiled, never_compiled, skip_frame
from trainstat.runtime import process
from trainstat.runtime.imports import when_imported

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Returns a token for `After`, or None if this call is of no interest.
Before = Callable[[Args, Kwargs], Any]
# Gets the token, and the call's result or else RAISED or EXHAUSTED.
After = Callable[[Any, Any], None]

RAISED, EXHAUSTED = object(), object()


class Probe:
    """One thing that is measured by wrapping functions. A fault turns this probe off, and no other.

    `install(probe, module)` runs once the module is imported, if it ever is.
    """

    def __init__(
        self,
        subject: str,
        module: str,
        install: Callable[["Probe", Any], None],
        complain: Callable[[str], None],
        recover: Callable[[], None],
    ) -> None:
        self.on = False
        self._subject, self._module, self._install = subject, module, install
        self._complain = complain
        self._recover = recover  # closes the phases that an interrupted probe has left open
        self._undo: list[Callable[[], None]] = []
        self._awaited = self._installed = False
        self._absorb: Callable[[Exception], Any] = self._fail_unless_passing

    def turn_on(self) -> None:
        self.on = True
        if not (self._awaited or self._installed):
            self._awaited = True
            when_imported(self._module, self._imported)

    def turn_off(self) -> None:
        """The wrappers stay, doing nothing, if taking them out would cause a recompilation."""
        self.on = False
        if not has_compiled():
            self._installed = False
            while self._undo:
                self._undo.pop()()

    def fail(self, error: Exception) -> None:
        if self.on:
            self.on = False
            self._complain(
                f"cannot measure {self._subject} with torch {torch.__version__}: {error!r}. "
                "The job goes on; a newer trainstat may know this version"
            )

    def replace(self, owner: Any, name: str, new: object) -> None:
        old = vars(owner).get(name) or getattr(owner, name)
        setattr(owner, name, new)

        def undo() -> None:
            if vars(owner).get(name) is new:  # or someone has wrapped ours in turn
                setattr(owner, name, old)

        self.on_removal(undo)

    def on_removal(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def wrap(self, owner: Any, path: str, before: Before, after: After | None = None) -> None:
        """Wrap the function or method that has this dotted path in `owner`."""
        outer, _, name = path.rpartition(".")
        owner = operator.attrgetter(outer)(owner) if outer else owner
        self.replace(owner, name, self.wrapper(getattr(owner, name), before, after))

    def wrap_native(self, owner: type, name: str, before: Before, after: After) -> None:
        """Wrap a method of a C++ class. Python subclasses keep the original.

        For them C++ would take the wrapper for an override and call it, for ever.
        """
        original = vars(owner)[name]
        wrapper = self.wrapper(getattr(owner, name), before, after)

        def get(_: object, instance: object, kind: type | None = None) -> Any:
            if type(instance) is owner:
                return MethodType(wrapper, instance)
            return original.__get__(instance, kind)

        self.replace(owner, name, type("Wrapped", (), {"__get__": skip_frame(get)})())

    def wrapper(self, original: Any, before: Before, after: After | None) -> Callable[..., Any]:
        before, after = never_compiled(before), never_compiled(after or _nothing)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # While Dynamo traces, this is all that it sees, so the graph is the same.
            if is_dynamo_compiling() or not self.on:
                return original(*args, **kwargs)
            try:
                token = before(args, kwargs)
            except Exception as error:  # noqa: BLE001
                token = self._absorb(error)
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
                except Exception as error:  # noqa: BLE001
                    self._absorb(error)
            return result

        return skip_frame(wrapper)

    def hook(self, action: Callable[[Any], object]) -> Callable[..., None]:
        """`action` as a hook of one argument, which never raises and is never compiled."""

        def hook(first: Any = None, *_: object) -> None:
            if not is_dynamo_compiling() and self.on:
                try:
                    action(first)
                except Exception as error:  # noqa: BLE001
                    self._absorb(error)

        return never_compiled(hook)

    def _fail_unless_passing(self, error: Exception) -> Any:
        self._recover()
        process.raise_if_from_signal_handler(error)
        if not isinstance(error, RecursionError | MemoryError):  # the job's state at this moment
            self.fail(error)

    def _imported(self) -> None:
        self._awaited = False
        if self.on:
            self._installed = True
            try:
                self._absorb = never_compiled(self._fail_unless_passing)
                self._install(self, sys.modules[self._module])
            except Exception as error:  # noqa: BLE001 (another version of the framework)
                self.fail(error)


def _nothing(token: object, result: object) -> None:
    pass
