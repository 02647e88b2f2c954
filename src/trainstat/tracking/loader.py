"""What `track` returns: a stand-in for a data loader that times each epoch."""

import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trainstat.runtime import clock
from trainstat.store.store import Store
from trainstat.tracking.batch_size import Count, Counts
from trainstat.tracking.stopwatch import Stopwatch

T = TypeVar("T")


def track(
    store: Store, source: Iterable[T], name: str, samples: Count[T], tokens: Count[T]
) -> "Tracked[T]":
    if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
        raise TypeError(f"track() needs an iterable such as a data loader, not {source!r}")
    # Separate classes, since frameworks take the mere presence of `__len__` as a promise.
    wrapper: type[Tracked[T]]
    if isinstance(source, Iterator):
        wrapper = _TrackedSizedIterator if isinstance(source, Sized) else _TrackedIterator
    else:
        wrapper = _TrackedSized if isinstance(source, Sized) else Tracked
    return wrapper(source, store, name, Counts(store, f"track(name={name!r})", samples, tokens))


class _Forwarding:
    """Has the attributes of its `_source`."""

    _source: Any

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # or `copy` would find the source's `__deepcopy__`
            raise AttributeError(attribute)
        return getattr(object.__getattribute__(self, "_source"), attribute)


class Tracked(_Forwarding, Generic[T]):
    def __init__(self, source: Iterable[T], *arguments: Any) -> None:
        vars(self).update(_source=source, _track_arguments=arguments)

    def __iter__(self) -> Iterator[T]:
        before = clock.monotonic()
        iterator = iter(self._source)
        kind = _SizedBatches if isinstance(iterator, Sized) else _Batches
        return kind(iterator, clock.monotonic() - before, *self._track_arguments)

    def __setattr__(self, attribute: str, value: object) -> None:
        setattr(self._source, attribute, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, *self._track_arguments)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...


class _TrackedSized(Tracked[T]):
    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index]


class _TrackedIterator(Tracked[T]):
    """`next` and `for` share one epoch. A `for` loop takes it over, so that `break` ends it."""

    def __iter__(self) -> Iterator[T]:
        if (batches := self._open_epoch()) is None:
            batches = super().__iter__()
        vars(self).update(_track_epoch=weakref.ref(batches), _track_held=None)
        return batches

    def __next__(self) -> T:
        if (batches := self._open_epoch()) is None:
            batches = vars(self)["_track_held"] = iter(self)
        return next(batches)

    def _open_epoch(self) -> Iterator[T] | None:
        reference = vars(self).get("_track_epoch")
        return reference() if reference else None


class _TrackedSizedIterator(_TrackedIterator[T], _TrackedSized[T]):
    pass


class _Batches(Generic[T]):
    """The iterator of one epoch.

    A generator would keep each batch alive through the step, end for good when the source raises,
    and put off `iter(source)`, which is where a DataLoader draws its seed.
    """

    def __init__(
        self, source: Iterator[T], set_up: float, store: Store, name: str, counts: Counts
    ) -> None:
        self._stopwatch: Stopwatch | None = None
        self._source, self._set_up_seconds = source, set_up
        self._store, self._name, self._counts = store, name, counts

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        current = self._stopwatch
        if current is None:
            current = self._stopwatch = Stopwatch(self._store, self._name, self._set_up_seconds)
        else:
            current.end_step()
        try:
            batch = next(self._source)
        except StopIteration:
            self._stopwatch = None
            current.end(whole=True)
            raise
        waited = clock.monotonic() - current.started
        samples, tokens = self._counts.of(batch)
        current.batch(samples, tokens, waited)
        return batch

    def __del__(self) -> None:
        if self._stopwatch is not None:  # `break` drops the iterator
            self._stopwatch.end(whole=False)


class _SizedBatches(_Batches[T], _Forwarding):
    """For a data loader's own iterator, which may have a length and a `state_dict`."""

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]
