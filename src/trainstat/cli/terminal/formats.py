"""Numbers and names as text. What was not measured gives None, and only 0 reads as 0."""

import functools
from collections.abc import Callable
from typing import Any

from trainstat.diagnosis.words import printable

Format = Callable[[float | None], str | None]

_CAUSES = {"nonfinite": "NaN or infinity", "input_bound": "waiting for data"}


def all_printable(value: Any) -> Any:
    """A JSON value with `printable` applied to every string in it."""
    if isinstance(value, dict):
        return {printable(key): all_printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [all_printable(each) for each in value]
    return printable(value) if isinstance(value, str) else value


def _measured(format: Callable[[float], str]) -> Format:
    return functools.wraps(format)(lambda value: None if value is None else format(value))


@_measured
def count(value: float) -> str:
    return f"{value:,.0f}"


def _digits(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


@_measured
def number(value: float) -> str:
    return _digits(value, 3)


@_measured
def precise(value: float) -> str:
    return _digits(value, 4)


@_measured
def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


@_measured
def size(value: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = sum(abs(value) >= 1024**power for power in range(1, len(units)))
    return f"{number(value / 1024**power)} {units[power]}"


@_measured
def age(seconds: float) -> str:
    whole = max(round(seconds), 0)
    minutes, hours = whole // 60, whole // 3600
    if whole < 120:
        return f"{whole} s"
    if minutes < 120:
        return f"{minutes} min"
    return f"{hours} h {minutes % 60} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def duration(seconds: float | None) -> str | None:
    if seconds is None or seconds >= 60:
        return age(seconds)
    return f"{number(1000 * seconds)} ms" if 0 < seconds < 1 else f"{number(seconds)} s"


def change(format: Format, before: float | None, after: float | None) -> str | None:
    return None if before is None or after is None else f"{format(before)} to {format(after)}"


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def cause_name(cause: str) -> str:
    return _CAUSES.get(cause, cause.replace("_", " "))
