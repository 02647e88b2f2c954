"""The token ids among a call's arguments."""

import inspect
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from trainstat.fold.events import Again
from trainstat.integrations.torch.patching.private import in_torch_func
from trainstat.integrations.torch.patching.probe import Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import declare, record
from trainstat.runtime import clock
from trainstat.tracking.batch_size import fields_of
from trainstat.tracking.threads import local

_NAMES = frozenset(
    {"input_ids", "token_ids", "text_ids", "input_seq", "text", "caption", "captions"}
    | {"tokens", "src_tokens", "input_tokens", "text_tokens"}
)
# Words in a name. The first kind goes beside the ids, and the second in their place.
_NOT_INPUTS = frozenset({"label", "target", "mask", "position", "length", "len", "type"})
_NOT_TEXT = frozenset({"user", "item", "cat", "categorical", "field", "edge", "triple"})
_ID_TYPES = (torch.int32, torch.int64)
_MAX_FIELDS, _MAX_DEPTH = 32, 3

_is_rehearsal = False  # a pipeline's stage is run only to learn its shapes


class Ids:
    """What one model's calls have shown of its ids."""

    def __init__(self, module: Any) -> None:
        forward: Any = inspect.unwrap(getattr(type(module), "forward", print))
        code = getattr(forward, "__code__", None)
        self.parameters: tuple[str, ...] = code.co_varnames[1 : code.co_argcount] if code else ()
        self.latest: Any = None  # a weak reference to their base, and their place in it
        self.argument: int | str | None = None  # the position or keyword of the latest call's
        self.is_table = False  # its matrix has a column for each field, such as user and item
        self._columns: Any = None  # a table always has the same
        self._unnamed: Any = None  # the shape of the first matrix, if no name vouches for it
        self._looked_up: Counter[int] = Counter()  # ids, by embedding layer
        # Lightning's step takes the batch, of whose ids the model may take all but the last column.
        self.step_input: Any = None  # their shape, while the first step is looked at
        self.unused_columns: int | None = -1  # -1 until then; None if the model takes other ids

    def count(self, module: Any, args: Args, kwargs: Kwargs) -> int | None:
        self.argument = None
        if _is_rehearsal or in_torch_func():
            return None
        is_step = vars(module).get("_current_fx_name") == "training_step"
        names = () if is_step else self.parameters
        name, found = find(names, args, kwargs, expected=self.latest is not None)
        if found is None or found.is_nested:
            return None if found is None else found.numel()
        if self.latest is None and name not in _NAMES:
            self.is_table = (has_offsets := _has_offsets(module, found.shape[1])) or (
                _embeddings(module) >= found.shape[1]  # unless its layers' calls show otherwise
            )
            self._unnamed = None if has_offsets else found.shape
            self._columns = found.shape[1:]
        self._note_repeat(found)
        self.argument = next((at for at, arg in enumerate(args) if arg is found), name)
        self.is_table &= found.shape[1:] == self._columns
        if found.ndim != 2 or not is_step:
            return found.numel()
        if self.unused_columns == -1:
            self.step_input, self.unused_columns = found.shape, 0
        return self._used(found.shape)

    def passed_as(self, argument: int | str, args: Args, kwargs: Kwargs) -> None:
        """For the short way, which knows the count, but not whether these ids are new."""
        found = kwargs[argument] if isinstance(argument, str) else args[argument]
        self._note_repeat(found)

    def layer_began(self, layer: Any, args: Args) -> None:
        """In a first call. A sequence goes through one embedding, and a table's columns do not."""
        is_lookup = isinstance(layer, torch.nn.Embedding) and args and isinstance(args[0], Tensor)
        if is_lookup and (shape := self._unnamed):
            size = args[0].numel()
            self._looked_up[id(layer)] += size
            if size == shape[0] and self._looked_up[id(layer)] < shape.numel():
                self.is_table = True
            elif self._looked_up[id(layer)] >= shape.numel() or size > max(shape):
                self.is_table, self._unnamed = False, None

    def passed_on(self, taken: Any) -> int | None:
        """The tokens of Lightning's first step, whose first layer has an input of this shape."""
        batch, self.step_input = self.step_input, None
        if len(taken) == 2:
            fits = (n for n in (0, 1) if sorted(taken) == sorted((batch[0], batch[1] - n)))
            self.unused_columns = next(fits, None)
        return self._used(batch)

    def _used(self, shape: Any) -> int | None:
        unused = self.unused_columns
        return None if unused is None else int(shape[0] * (shape[1] - unused))

    def _note_repeat(self, found: Tensor) -> None:
        base, grad = found if found._base is None else found._base, torch.is_grad_enabled()
        version = 0 if found.is_inference() else found._version
        place = found.storage_offset(), found.shape, version, grad
        if self.latest and self.latest[0]() is base and self.latest[1] == place:
            record(Again(clock.monotonic(), local.thread.serial))
        else:
            self.latest = weakref.ref(base), place


def find(
    names: tuple[str, ...], args: Args, kwargs: Kwargs, *, expected: bool = False
) -> tuple[str, Tensor | None]:
    """The input that is named as ids, or else the first one if it is a matrix of integers.

    `names` are those of `args`. A vector or a single column is as likely to be labels, unless ids
    are `expected`.
    """
    inputs = [(names[n] if n < len(names) else "", arg) for n, arg in enumerate(args[:_MAX_FIELDS])]
    its_name, first = "", None
    for key, item in (*inputs, *kwargs.items()):
        for name, tensor in _tensors(key, item, _MAX_DEPTH):
            if name in _NAMES:
                return name, None if tensor.is_floating_point() else tensor
            if first is None and _words(name).isdisjoint(_NOT_INPUTS):
                its_name, first = name, tensor
    if first is None or first.dtype not in _ID_TYPES or first.ndim != 2:
        return "", None
    is_wide = expected or first.is_nested or first.shape[1] > 1
    return its_name, first if is_wide and _words(its_name).isdisjoint(_NOT_TEXT) else None


@lru_cache(256)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in name.lower().split("_"))


def _embeddings(module: Any) -> int:
    return sum(isinstance(layer, torch.nn.Embedding) for layer in module.modules())


def _has_offsets(module: Any, columns: int) -> bool:
    """Fields that share one embedding have an offset each."""
    return any(
        "offset" in name and getattr(value, "shape", ())[-1:] == (columns,)
        for layer in module.modules()
        for name, value in (*vars(layer).items(), *layer._buffers.items())
    )


def _tensors(name: str, item: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield name, item
    elif depth:
        for key, field in islice(fields_of(item), _MAX_FIELDS):
            yield from _tensors(key if type(key) is str else name, field, depth - 1)


@declare("a pipeline's tokens", "torch.distributed.pipelining")
def _pipeline(probe: Probe, module: Any) -> None:
    def began(*_: object) -> bool:
        global _is_rehearsal
        _is_rehearsal = True
        return True

    def ended(*_: object) -> None:
        global _is_rehearsal
        _is_rehearsal = False

    # Older versions do it without gradients, which never counts as training.
    if hasattr(module.PipelineStage, "_forward_metadata_inference"):
        probe.wrap(module, "PipelineStage._forward_metadata_inference", began, ended)
