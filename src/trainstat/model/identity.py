"""Who a rank is."""

from msgspec import Struct


class Identity(Struct, frozen=True):
    run: str
    rank: str
    host: str
    world_size: str | None
