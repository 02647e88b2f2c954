"""`log` and `progress`. A bad value costs that value and one warning, never the job."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from trainstat import catalog
from trainstat.fold.events import GLOBAL_STEP, Claimed, Progressed
from trainstat.model.labels import as_label
from trainstat.runtime import process
from trainstat.stats import as_count
from trainstat.store.store import Store
from trainstat.tracking.log import Log
from trainstat.tracking.tensors import TensorReader, is_tensor

MAX_KEYS = 128  # for each name


class Scalars:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys: dict[str, set[str]] = {}  # by name
        # By name: the keys that `log` has checked, and where their values go.
        self._quick: dict[str, tuple[set[str], Callable[[object], None]]] = {}
        self._tensors = TensorReader()
        store.refreshers.append(lambda final: self.collect())

    def log(self, values: Mapping[str, Any], name: str) -> None:
        try:  # the usual case, in as few operations as possible: floats under known keys
            (known, add), copy = self._quick[name], {**values}
            for key in copy:
                if key not in known or type(copy[key]) is not float:
                    break
            else:
                return add(copy)
        except Exception as error:  # noqa: BLE001 (whatever is wrong is named below)
            process.raise_if_from_signal_handler(error)
        try:
            name, items = as_label(name, "name"), [*values.items()]
        except Exception as error:  # noqa: BLE001
            message = f"log() takes a dict and a name, not {values!r:.80} and {name!r:.80}: {error}"
            return self._store.faults.report("integration", message, key="log")
        for key, value in items:
            if self.put(name, key, value) and not process.is_importing_script():
                add = self._store.channel("scalars", name).add
                if key not in (known := self._quick.setdefault(name, (set(), add))[0]):
                    known.add(key)
                    self._store.part(Log).note(Claimed, name, key)
        return None

    def put(self, name: str, key: Any, value: Any) -> bool:
        """Record one value, and return whether it was usable."""
        try:
            if type(key) is not str or key not in self._keys.get(name, ()):
                key = as_label(key, "its key")
                if not self._admit(name, key):
                    return False
        except (TypeError, ValueError) as error:
            return self._refuse(key, error)
        channel = self._store.channel("scalars", name)
        return self.try_to_read(key, value, lambda number: channel.add({key: number}))

    def try_to_read(self, key: str, value: Any, deliver: Callable[[float], None]) -> bool:
        """Call `deliver` with the number in `value`, now or once it has arrived from a GPU."""
        try:
            if is_tensor(value):
                return self._tensors.read(value, deliver)
            deliver(_as_float(value))
        except Exception as error:  # noqa: BLE001 (the value's own class may raise anything)
            return self._refuse(key, error)
        return True

    def collect(self, *, on_any_thread: bool = False) -> None:
        """Record the values that have arrived from a GPU."""
        self._tensors.collect(on_any_thread=on_any_thread)

    def progress(self, step: Any, total: Any, name: Any) -> None:
        changes, log = {}, self._store.part(Log)
        for metric, what, value in (
            (catalog.GLOBAL_STEP, "step", step),
            (catalog.PLANNED_STEPS, "total", total),
        ):
            try:
                name = as_label(name, "name")
                if value is not None or what == "step":
                    changes[metric] = _as_steps(value, what)
            except (TypeError, ValueError) as error:
                message = f"progress() cannot use its {what}: {error}"
                self._store.faults.report("integration", message, key=("progress", what))
        if changes and log.admits(name):
            self._store.update(name, changes)
            log.note(Claimed, name, GLOBAL_STEP)
        log.progress(Progressed)

    def forget(self, name: str) -> None:
        self._keys.pop(name, None)
        self._quick.pop(name, None)

    def _refuse(self, key: object, error: Exception) -> bool:
        process.raise_if_from_signal_handler(error)
        message = f"cannot log {key!r:.80}: {error}"
        self._store.faults.report("integration", message, key=("log", repr(key)))
        return False

    def _admit(self, name: str, key: str) -> bool:
        if not self._store.admit(name):
            return False
        keys = self._keys.setdefault(name, set())
        if key not in keys and len(keys) >= MAX_KEYS:
            message = f"cannot log {key!r}, or other new keys of {name!r}: the limit is {MAX_KEYS}"
            self._store.faults.report("name_limit", message, key="key_limit")
            return False
        keys.add(key)
        return True


def _as_float(value: Any) -> float:
    if hasattr(value, "__array_interface__") and value.size == 1:  # NumPy
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        raise TypeError(f"it is a {type(value).__name__}, not a number or a one-element tensor")
    return float(value)  # type: ignore[arg-type]


def _as_steps(value: Any, what: str) -> int:
    if is_tensor(value) and not value.is_cpu:
        raise ValueError("reading it would wait for its device")
    return as_count(int(value) if isinstance(value, float) and value.is_integer() else value, what)
