"""What `trainstat.phase` returns: a context manager and a decorator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trainstat.fold.events import Entered, Left
from trainstat.model.labels import as_label
from trainstat.model.phases import PHASES
from trainstat.runtime import clock, words
from trainstat.store.store import Store
from trainstat.tracking.log import Log
from trainstat.tracking.tensors import is_being_compiled
from trainstat.tracking.threads import blame, local

F = TypeVar("F", bound=Callable[..., Any])

MAX_USER_PHASES = 32


class Phase:
    """Holds no state of its own, so one can be entered again, from anywhere."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._slot = store, name, words.slot(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Phase.__init__(self, state["_store"], state["_name"])  # each process has its own slots

    def __enter__(self) -> None:
        thread, name, log = local.thread, self._name, self._store.parts[Log]
        thread.open.append(thread.slot)
        thread.record(Entered(clock.monotonic(), thread.serial, name), log.channels, self._slot)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        thread, name, log = local.thread, self._name, self._store.parts[Log]
        outer = thread.open.pop() if thread.open else 0
        thread.record(Left(clock.monotonic(), thread.serial, name), log.channels, outer)
        if error is not None:
            blame(name)

    def __call__(self, function: F) -> F:
        import inspect  # slow to import, and only a decorator needs it

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            self._store.faults.warn(
                f"the phase {self._name!r} cannot time the generator {function.__name__}: "
                "use `with` inside it"
            )
            return function

        def plain(*args: Any, **kwargs: Any) -> Any:
            if is_being_compiled():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = awaiting if inspect.iscoroutinefunction(function) else plain
        return cast(F, functools.wraps(function)(wrapper))


class _Unmeasured(Phase):
    def __init__(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: F) -> F:
        return function


UNMEASURED = _Unmeasured()


class Phases(dict[str, Phase]):
    """A store's phases by name."""

    def __init__(self, store: Store) -> None:
        super().__init__({name: Phase(store, name) for name in PHASES})
        self._store = store

    def add(self, name: Any) -> Phase:
        """The phase of a new name. A bad name, or one too many, gets a warning and no measuring."""
        faults = self._store.faults
        try:
            label = as_label(name, "its name")
        except (TypeError, ValueError) as error:
            faults.report("integration", f"cannot time the phase {name!r:.80}: {error}")
            # `@phase` without a name must still leave a function that works.
            return cast(Phase, name) if callable(name) else UNMEASURED
        if len(self) >= len(PHASES) + MAX_USER_PHASES:
            message = (
                f"cannot time the phase {name!r}, or other new ones: "
                f"the limit is {MAX_USER_PHASES} of your own"
            )
            faults.report("name_limit", message, key="phase_limit")
            return UNMEASURED
        return self.setdefault(name, Phase(self._store, label))
