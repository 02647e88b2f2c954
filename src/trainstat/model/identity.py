"""Who a rank is."""

from msgspec import Struct


class Identity(Struct, frozen=True):
    run: str
    rank: str
    host: str
    world_size: str | None


class Process(Struct, frozen=True):
    """A process, told apart from others with its id at another time or in another container."""

    pid: int
    started: int  # in clock ticks since boot
    namespace: str


class Launch(Struct, frozen=True):
    """The `trainstat run` that a snapshot comes from."""

    id: str
    printed: bool = False  # made by `run` from a rank's output, and not by the rank itself
    joined: bool = False  # printed, and the rank also reports for itself
