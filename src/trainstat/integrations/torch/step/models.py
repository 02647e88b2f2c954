"""What is known of each module that the program calls, and of the batch in its input."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from trainstat.fold.events import NO_BATCH, Samples
from trainstat.integrations.torch.patching.private import in_torch_func
from trainstat.integrations.torch.patching.probe import Args, Kwargs
from trainstat.integrations.torch.step.forms import Seen
from trainstat.integrations.torch.step.ids import Ids
from trainstat.runtime import process
from trainstat.tracking.batch_size import BatchSize, shape_of
from trainstat.tracking.threads import serials

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_SIZE = BatchSize()

known: dict[int, "Model"] = {}  # by the id of the module, or of a wrapper around it
watched: set[int] = set()  # the serial numbers of those that are timed within other modules too


class Model:
    __slots__ = (
        *("serial", "module", "is_usual", "has_weights", "is_on_cpu", "axis", "is_new", "is_open"),
        *("is_trainer", "on_call", "layer_shape", "first_inner", "_references"),
        *("seen", "tokens", "key", "ids", "settings"),
    )

    def __init__(self, module: Any) -> None:
        self.serial = next(serials)
        self.module: Callable[[], Any] = weakref.ref(module)
        weight = next(module.parameters(), None)
        self.has_weights, self.is_on_cpu = weight is not None, weight is None or weight.is_cpu
        # The dimension of its input that has the samples; None until a call has shown it.
        self.axis: int | None = None if any(map(is_time_major, module.modules())) else 0
        self.seen: dict[Hashable, Seen] = {}  # the forms of call that need no close look
        # Of the latest call that had one: whether it may join those, its tokens and its key.
        self.is_usual = False
        self.tokens: int | None = None
        self.key = 0
        self.settings: dict[int, set[object]] = {}  # the plain values of each argument, so far
        self.ids = Ids(module)
        self.is_new, self.is_open = True, False
        self.is_trainer = False  # it runs whole steps, so that its call is no forward pass
        self.on_call: Callable[..., None] | None = None
        # What a close look has seen within the open call.
        self.layer_shape: Any = ()  # of the input to a layer with `batch_first=False`
        self.first_inner: Any = None  # the first model called, its input's shape, and its samples
        self._references: list[object] = []

    @staticmethod
    def of(module: Any) -> "Model":
        if (model := known.get(key := id(module))) is None:
            inner = _wrapped(module)
            model = known[key] = Model(module) if inner is None else Model.of(inner)
            model._references.append(weakref.ref(module, partial(known.pop, key)))
        return model

    def began_with(self, inner: "Model", shape: Any, rows: Samples | None) -> None:
        self.first_inner = inner, shape, rows
        if self.ids.step_input:
            self.tokens = self.ids.passed_on(shape)

    def rows(self, shape: Any) -> Samples:
        """A layer with `batch_first=False` has the samples second, but its model need not."""
        layer = shape if is_time_major(self.module()) else self.layer_shape
        if self.axis is None and len(layer) == 3 and layer[1] in shape[:2]:
            self.axis = None if shape[:1] == shape[1:2] else shape.index(layer[1])
            return int(layer[1])
        if self.axis is None or self.axis >= len(shape):
            return "the model has a layer with batch_first=False"
        return int(shape[self.axis])


def forget_forms() -> None:
    for model in [*known.values()]:
        model.seen.clear()


def is_time_major(module: Any) -> bool:
    return getattr(module, "__dict__", {}).get("batch_first") is False


def size_of(args: Args, kwargs: Kwargs) -> tuple[Any, Samples | None]:
    """The shape of a call's main input, and its samples if they are not one of its dimensions."""
    inputs = args[0] if args else kwargs
    if in_torch_func():
        return (), "the model is called within torch.func"
    if isinstance(inputs, torch.Tensor) and not inputs.is_nested:
        shape = inputs.shape
        is_one = len(shape) < 2 and (not shape or inputs.is_floating_point())
        return shape, NO_BATCH if is_one else None
    try:
        rows = _SIZE.count(inputs)
        ids: Any = getattr(kwargs.get("input_ids"), "shape", ())
        return (ids, None) if ids[:1] == (rows,) else (shape_of(inputs, rows)[:2], rows)
    except Exception as error:  # noqa: BLE001 (the user's batch class)
        process.raise_if_from_signal_handler(error)
        return (), str(error)


def tokens_of(model: Model, args: Args, kwargs: Kwargs) -> int | None:
    ids = model.ids
    before = ids.is_table, ids.latest is None
    tokens = ids.count(model.module(), args, kwargs) if model.has_weights else None
    if (ids.is_table, ids.latest is None) != before:  # earlier forms now have other tokens
        model.seen.clear()
    if ids.step_input:
        model.is_new, model.first_inner = True, None
    return None if ids.is_table and not model.is_new else tokens


def _wrapped(module: Any) -> Any:
    """The model directly inside DDP, DataParallel or `torch.compile`."""
    name = "module" if isinstance(module, _WRAPPERS) else "_orig_mod"
    return module._modules[name] if name in module._modules else None  # noqa: SIM401 (scripted)
