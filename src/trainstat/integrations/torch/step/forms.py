"""A call's form: what it shares with every call that has the same samples, tokens and FLOPs."""

from collections.abc import Hashable
from typing import Any

from msgspec import Struct
from torch import Tensor, is_grad_enabled

from trainstat.fold.events import Samples
from trainstat.integrations.torch.patching.private import (
    dispatch_modes,
    in_jit_trace,
    in_torch_func,
)
from trainstat.integrations.torch.patching.probe import Args, Kwargs

MAX_FORMS = 1024  # of one model
_PLAIN = (type(None), bool, int, float, str)


class Seen(Struct, gc=False):
    """What a close look has found in a call of some form."""

    key: int  # tells its FLOPs from those of other calls
    shape: Any  # of its main input
    rows: Samples | None
    length: int
    tokens: int | None
    ids: int | str | None  # their position or keyword


def form_of(training: bool, args: Args, kwargs: Kwargs) -> Hashable:
    """None if only a close look can tell. `calls.py` has the same for a lone tensor."""
    if dispatch_modes() or in_jit_trace() or in_torch_func():
        return None
    if "position_ids" in kwargs:  # their values may say how many samples are packed in a row
        return None
    form: list[Any] = [is_grad_enabled(), training, *kwargs]
    for value in (*args, *kwargs.values()):
        if type(value) is Tensor and not (value.is_meta or value.is_nested):
            form += value.shape, value.requires_grad
        elif type(value) in _PLAIN:
            form.append((type(value), value))
        else:
            return None
    return tuple(form)
