"""A probe wraps a few functions, and can put the originals back."""

import operator
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainstat.integrations.torch.patching.dynamo import has_compiled, never_compiled, skip_frame
from trainstat.integrations.torch.patching.like_importlib_bootstrap import (
    EXHAUSTED,
    RAISED,
    After,
    Args,
    Before,
    Kwargs,
    wrap,
)
from trainstat.runtime import process
from trainstat.runtime.imports import when_imported

__all__ = ["EXHAUSTED", "RAISED", "After", "Args", "Before", "Kwargs", "Probe"]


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
        self._undo: list[Callable[[], object]] = []
        self._awaited = self._installed = False
        self.absorb: Callable[[BaseException], Any] = self._fail_unless_passing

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
        if isinstance(new, FunctionType) and _pickled_as(new) is not new:
            is_module = isinstance(owner, ModuleType)
            new.__module__ = owner.__name__ if is_module else owner.__module__
            new.__qualname__ = name if is_module else f"{owner.__qualname__}.{name}"

        def undo() -> None:
            if vars(owner).get(name) is new:  # or someone has wrapped ours in turn
                setattr(owner, name, old)

        self.on_removal(undo)

    def on_removal(self, undo: Callable[[], object]) -> None:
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
        wrapper: Any = wrap(
            self, original, never_compiled(before), never_compiled(after or _nothing)
        )
        wrapper.__prepare_scriptable__ = lambda: original  # TorchScript compiles that instead
        return skip_frame(wrapper)  # type: ignore[no-any-return]

    def hook(self, action: Callable[[Any], object]) -> Callable[..., None]:
        """`action` as a hook of one argument, which never raises and is never compiled."""

        def hook(first: Any = None, *_: object) -> None:
            if not is_dynamo_compiling() and self.on:
                try:
                    action(first)
                except BaseException as error:  # noqa: BLE001
                    self.absorb(error)

        return never_compiled(hook)

    def guarded(self, after: After) -> After:
        """`after`, for a wrapper of one's own."""

        def guarded(token: Any, result: object) -> None:
            try:
                after(token, result)
            except BaseException as error:  # noqa: BLE001
                self.absorb(error)

        return never_compiled(guarded)

    def _fail_unless_passing(self, error: BaseException) -> Any:
        self._recover()
        if not isinstance(error, Exception):
            raise error
        process.raise_if_from_signal_handler(error)
        if not isinstance(error, RecursionError | MemoryError):  # the job's state at this moment
            self.fail(error)

    def _imported(self) -> None:
        self._awaited = False
        if self.on:
            self._installed = True
            try:
                self.absorb = never_compiled(self._fail_unless_passing)
                self._install(self, sys.modules[self._module])
            except Exception as error:  # noqa: BLE001 (another version of the framework)
                self.fail(error)


def _pickled_as(function: FunctionType) -> object:
    """What pickle finds under a function's name. It refuses the function unless that is itself."""
    try:
        return operator.attrgetter(function.__qualname__)(sys.modules[function.__module__])
    except (AttributeError, KeyError):
        return None


def _nothing(token: object, result: object) -> None:
    pass
