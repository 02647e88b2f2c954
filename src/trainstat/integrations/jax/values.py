"""What is known of one value in a jaxpr."""

from typing import Any

import jax.numpy as jnp
from msgspec import Struct

Shape = tuple[int, ...]


class Value(Struct, eq=False):
    shape: Shape
    inputs: int = 0  # a bit for each input of the program that it depends on
    leads: int = 0  # those of them whose first dimension is its own
    rows: frozenset[int] = frozenset()  # of the model's arguments that it depends on
    made_by: str = ""  # a primitive
    shards: int = 1  # of which this is one, within `shard_map`
    slices: int = 1  # of which this is one, within a `scan` of the model's
    constant: float | None = None
    in_model: bool = False
    is_gradient: bool = False  # or made from one
    is_smooth: bool = False  # made from the model's floats, with no integer or comparison between
    is_deep: bool = False  # and by way of a product
    is_reduced: bool = False  # smooth, and one number or a stack of such
    is_multiple: bool = False  # of a loss: times a count, or summed over updates
    is_one_hot: bool = False
    nearness: int = 0  # to the number that is differentiated, as in `roots`
    added_to: int = 0  # the bit of an input, if this is that plus the loss
    divisor: float = 1.0  # by which it was divided once it was a mean already


def rows_of(value: Value) -> int:
    return value.shape[0] * value.shards if value.shape else 0


def is_plain(variable: Any) -> bool:
    """Whether it can say when it is ready. A random key cannot, nor can an integer's gradient."""
    return _holds(variable, jnp.number) or _holds(variable, jnp.bool_)


def is_float(variable: Any) -> bool:
    return _holds(variable, jnp.floating)


def _holds(variable: Any, kind: Any) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, kind)
