"""Logged values: the latest of each key, and how many were not finite."""

from itertools import chain
from math import isfinite

from trainstat import catalog
from trainstat.model.values import Changes, Labelled


def fold(logs: list[dict[str, float]], _: None) -> tuple[Changes, None]:
    latest: dict[str, float] = {}
    for values in logs:
        latest |= values
    nonfinite: list[str] = []
    if not isfinite(sum(chain.from_iterable(map(dict.values, logs)))):
        nonfinite = [key for values in logs for key, value in values.items() if not isfinite(value)]
    changes: dict[Labelled, float] = {}
    for key, value in latest.items():
        changes[Labelled(catalog.SCALAR, (key,))] = value
        changes[Labelled(catalog.NONFINITE, (key,))] = nonfinite.count(key)
    return changes, None
