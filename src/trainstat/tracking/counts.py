"""A batch's samples and tokens, counted as the user asked. A count that fails is absent."""

from collections.abc import Callable
from typing import Any, TypeVar

from trainstat.runtime import process
from trainstat.stats import as_count
from trainstat.store.store import Store
from trainstat.tracking.batch_size import Ambiguous, BatchSize

T = TypeVar("T")
Count = int | Callable[[T], int | None] | None


class Counts:
    """`owner` names, for warnings, the call that takes `samples=` and `tokens=`."""

    def __init__(self, store: Store, owner: str, samples: Count[Any], tokens: Count[Any]) -> None:
        self._store, self._owner = store, owner
        self.samples, self.tokens = (
            how if how is None or callable(how) else as_count(how, field)
            for how, field in ((samples, "samples"), (tokens, "tokens"))
        )
        self._by_form = samples is None and tokens is None

    def of(self, batch: object, size: BatchSize) -> tuple[int | None, int | None]:
        """The samples and the tokens. `size` counts the samples if the user did not say how."""
        if self._by_form and type(batch) is tuple and not size.usual:
            try:  # (x, y) is by far the commonest batch, and is worth a path without calls
                x, y = batch
                if (count := x.shape[0]) == y.shape[0] and type(count) is int:
                    return count, None
            except Exception as error:  # noqa: BLE001
                process.raise_if_from_signal_handler(error)  # any other form is dealt with below
        tokens = None if self.tokens is None else self._count(self.tokens, batch, "tokens")
        if self.samples is not None:
            return self._count(self.samples, batch, "samples"), tokens
        try:
            return size.count(batch), tokens
        except Exception as error:  # noqa: BLE001 (the user's batch class)
            self._complain("samples", error)
            return None, tokens

    def _count(self, how: Any, batch: object, field: str) -> int | None:
        try:
            count = how if isinstance(how, int) else how(batch)
            return None if count is None else as_count(count, field)
        except Exception as error:  # noqa: BLE001 (the user's function)
            self._complain(field, error)
            return None

    def _complain(self, field: str, error: Exception) -> None:
        process.raise_if_from_signal_handler(error)
        if not isinstance(error, Ambiguous):
            self._store.faults.count("integration")
        self._store.faults.warn(
            f"cannot count the {field} in a batch: "
            f"{error if isinstance(error, Ambiguous) else repr(error)}. "
            f"Pass {self._owner} a number or a function of the batch as {field}=",
            key=(self._owner, field),
        )
