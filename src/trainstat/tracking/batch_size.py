"""How many samples and tokens a batch holds."""

import operator
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, TypeVar

from trainstat.stats import as_count
from trainstat.store.store import Store

T = TypeVar("T")
Count = int | Callable[[T], int | None] | None


class Counts:
    """Counts batches as the user asked `owner` to. A count that fails costs only its metric."""

    def __init__(self, store: Store, owner: str, samples: Count[Any], tokens: Count[Any]) -> None:
        self._store, self._owner = store, owner
        self._samples, self._tokens = (
            how if how is None or callable(how) else as_count(how, field)
            for how, field in ((samples, "samples"), (tokens, "tokens"))
        )

    def of(self, batch: object) -> tuple[int | None, int | None]:
        """The samples and the tokens, each None if it was not measured."""
        tokens = None if self._tokens is None else self._count(self._tokens, batch, "tokens")
        return self._count(self._samples, batch, "samples"), tokens

    def _count(self, how: Count[Any], batch: object, field: str) -> int | None:
        try:
            if how is not None:
                count = how if isinstance(how, int) else how(batch)
                return None if count is None else as_count(count, field)
            if (length := leading_dimension(batch)) is not None:
                return length
            problem = f"found no array in a {type(batch).__name__}"
        except Exception as error:  # noqa: BLE001 (the user's function or batch class)
            problem = repr(error)
            self._store.faults.count("integration")
        self._store.faults.warn(
            f"cannot count the {field} in a batch: {problem}. "
            f"Pass {self._owner} a number or a function of the batch as {field}=",
            key=(self._owner, field),
        )
        return None


def leading_dimension(batch: object) -> int | None:
    """The length of the first array in a batch. The search is bounded: it runs every step."""
    # Nearly always it is the first item, which is much quicker to try than to search for.
    first: Any = batch
    kind = type(first)
    if (kind is tuple or kind is list) and first:
        first = first[0]
    elif kind is dict and first:
        first = first[next(iter(first))]
    if not isinstance(first, dict) and (shape := getattr(first, "shape", None)):
        return operator.index(shape[0])

    pending: list[Any] = [batch]
    for _ in range(100):
        item = pending.pop()
        if isinstance(item, (tuple, list)):
            pending += item[15::-1]
        elif not isinstance(item, dict) and (shape := getattr(item, "shape", None)):
            return operator.index(shape[0])
        elif isinstance(item, (dict, Mapping)):
            pending += [*islice(item.values(), 64)][::-1]
        if not pending:
            break
    return None
