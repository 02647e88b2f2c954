"""Requests that arrive together share one result, and none gets a result older than itself."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from trainstat.runtime import threads

T = TypeVar("T")


class Shared(Generic[T]):
    """Computes one result at a time. All who come meanwhile share the next."""

    def __init__(self) -> None:
        self._computing = threads.Lock()
        self._next: dict[Hashable, list[T]] = {}  # by key, a list that is empty until computed

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of a `compute` for this key that began after this call did."""
        result = self._next.setdefault(key, [])
        with self._computing:
            if not result:
                if self._next.get(key) is result:
                    del self._next[key]
                result.append(compute())
        return result[0]
