"""Acting once a module is imported, without importing it."""

import sys
from collections.abc import Callable
from typing import Any

import wrapt  # type: ignore[import-untyped,unused-ignore]


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` once the whole module has run, or now if it has. It must not raise."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if not getattr(spec, "_initializing", False):
        wrapt.register_post_import_hook(lambda module: action(), name)
        return

    # Its import has begun, so it is too late for a hook and too early to act: a framework's first
    # line is often what imports torch. The only sign of the end is that Python clears this flag.
    kind: Any = type(spec)

    def set_attribute(self: Any, attribute: str, value: object) -> None:
        done = attribute == "_initializing" and not value
        if done:
            object.__setattr__(self, "__class__", kind)
        kind.__setattr__(self, attribute, value)
        if done and name in sys.modules:  # or the import failed
            action()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})
