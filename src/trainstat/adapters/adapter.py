"""What an adapter is."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from trainstat.model.values import Changes


class Adapter(Struct, frozen=True):
    """How one kind of item becomes metrics."""

    # (items, memo) -> (changes, new memo). The memo starts as None. A fold may be run twice or
    # abandoned, so it must change neither argument.
    fold: Callable[[list[Any], Any], tuple[Changes, Any]]
    batch_size: int = 256
