"""What the driver says of a GPU's health."""

from msgspec import Struct


class Incident(Struct, frozen=True):
    time: float
    text: str  # ends the sentence "Its GPU ..."
    is_hardware: bool  # else the program may have caused it


class Health(Struct, frozen=True):
    incidents: tuple[Incident, ...] = ()
    slowdown: Incident | None = None  # the latest time at which its clock had long been held down
