"""Which tensors, and how many bytes, one run of Python's cycle collector frees."""

import gc
import weakref
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, compress
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch

from trainstat.integrations.torch.patching.dynamo import never_compiled

# Only the newest objects of a generation are looked at, which bounds the cost on a large heap.
# A cycle that a loop makes at every step is among them.
MAX_OBJECTS = 250_000
MAX_TENSORS = 10_000

_is_tensor_type = type.__subclasscheck__.__get__(torch.Tensor)


def _tensors(generations: tuple[int, ...]) -> list[torch.Tensor]:
    """The newest tensors of these generations, which are given oldest first.

    All the work is done in one call, by iterators written in C, so that no other thread runs while
    every object is referenced. It might be growing a tuple, which then raises SystemError.
    """
    objects: list[Any] = []
    newest = map(itemgetter(slice(-MAX_OBJECTS, None)), map(gc.get_objects, generations))
    fill: Iterator[Any] = filter(None, map(objects.extend, newest))
    select = compress(objects, map(_is_tensor_type, map(type, objects)))
    release: Iterator[Any] = iter(objects.clear, None)
    return list(chain(fill, select, release))[-MAX_TENSORS:]


def _note_death(collecting_thread: int, dead: list[int], reference: object) -> None:
    if get_ident() == collecting_thread:  # the others go on freeing tensors in the usual way
        dead.append(id(reference))


@cache
def _never_compiled_note_death() -> Any:
    return never_compiled(_note_death)


class Census:
    """Weak references, held for the length of one collection.

    No longer: `torch.utils.swap_tensors`, and so `Module.to`, refuses a tensor that has one.
    """

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        # By the reference's id: a storage's bytes, or None for a tensor.
        self._sizes: dict[int, int | None] = {}
        self._unsized: set[int] = set()
        self._seen: set[int] = set()
        self._dead: list[int] = []
        self._died = partial(_never_compiled_note_death(), get_ident(), self._dead)

    def add(self, *generations: int) -> None:
        with torch._C.DisableTorchFunction():  # or subclasses and modes would see these calls
            for tensor in _tensors(generations):
                reference = self._follow(tensor, None)
                try:
                    self._add_storage(tensor)
                except (RuntimeError, NotImplementedError):  # sparse, mkldnn, inside vmap
                    self._unsized.add(reference)
        tensor = None  # type: ignore[assignment]
        self._dead.clear()  # what died so far was only kept alive by our list

    def result(self) -> tuple[int, int, bool]:
        """The tensors freed, their bytes, and whether the bytes of any are unknown."""
        sizes = [self._sizes[reference] for reference in self._dead]
        return sizes.count(None), sum(filter(None, sizes)), not self._unsized.isdisjoint(self._dead)

    def _add_storage(self, tensor: torch.Tensor) -> None:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return  # a fake tensor or a wrapper, such as DTensor, whose inner tensors are counted
        if tensor.is_meta:
            raise NotImplementedError  # its storage has a size and no memory
        storage = tensor.untyped_storage()
        # One that cannot be resized borrows its memory, from NumPy for example, and frees none.
        if id(storage) not in self._seen and (storage.resizable() or storage.is_shared()):
            self._seen.add(id(storage))
            self._follow(storage, storage.nbytes())

    def _follow(self, target: object, size: int | None) -> int:
        reference = weakref.ref(target, self._died)
        self._references.append(reference)
        self._sizes[id(reference)] = size
        return id(reference)
