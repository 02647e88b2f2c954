"""What the flags of `trainstat run` ask for, beside running the command."""

from msgspec import Struct


class Wishes(Struct, frozen=True):
    summary_file: str | None
    record: str | None
    quiet: bool
    on_finding: str | None
    stop_on: frozenset[str]
    stop_after: float
    environment: dict[str, str]  # as `run` was given it
