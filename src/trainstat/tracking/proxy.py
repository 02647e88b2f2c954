"""An object that passes for another, since frameworks choose what to do by a loader's class."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

# Python looks these up on the class. Each is forwarded only if the target has it, since frameworks
# take the mere presence of `__len__` as a promise.
_SPECIAL = ("__len__", "__getitem__", "__contains__", "__reversed__", "__bool__", "__call__")
# What must be answered by the proxy, or a copy or a direct call would get the bare target.
_OWN = frozenset({"__iter__", "__next__", "__enter__", "__reduce_ex__"})
_HIDDEN = frozenset({"__copy__", "__deepcopy__"})


class Proxy:
    """Has its target's attributes, `vars()` and class, as far as `isinstance` can tell."""

    __slots__ = ("__weakref__", "_target")

    def __init__(self, target: object) -> None:
        object.__setattr__(self, "_target", target)

    @staticmethod
    def target(proxy: "Proxy") -> Any:
        return object.__getattribute__(proxy, "_target")

    def __getattribute__(self, attribute: str) -> Any:
        if attribute in _OWN or attribute in _HIDDEN:
            return object.__getattribute__(self, attribute)
        target = Proxy.target(self)
        return class_for(self, target) if attribute == "__class__" else getattr(target, attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        setattr(Proxy.target(self), attribute, value)

    def __delattr__(self, attribute: str) -> None:
        delattr(Proxy.target(self), attribute)

    def __repr__(self) -> str:
        return repr(Proxy.target(self))


def class_for(proxy: object, target: Any) -> type:
    """What `proxy.__class__` should be. Not `list`: to Lightning that is a list of loaders."""
    kind: Any = type(target)
    return type(proxy) if kind.__module__ == "builtins" else _both(kind, target.__class__)


@lru_cache(maxsize=64)
def _both(real: type, claimed: type) -> type:
    """Accelerate's loaders claim another class than their own, and are tested for either."""
    if issubclass(real, claimed):
        return real
    return claimed if issubclass(claimed, real) else type(real.__name__, (real, claimed), {})


def special_methods(target: object) -> dict[str, Callable[..., Any]]:
    methods = {name: _forward(name) for name in _SPECIAL if hasattr(type(target), name)}
    if hasattr(type(target), "__enter__"):
        methods.update(__enter__=_enter, __exit__=_forward("__exit__"))
    return methods


def _forward(name: str) -> Callable[..., Any]:
    return lambda proxy, *args, **kwargs: getattr(Proxy.target(proxy), name)(*args, **kwargs)


def _enter(proxy: Proxy) -> Any:
    entered = Proxy.target(proxy).__enter__()
    return proxy if entered is Proxy.target(proxy) else entered
