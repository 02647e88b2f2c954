"""One rank from several snapshots: its own, and what `trainstat run` read in its output."""

import math
from collections import Counter

from msgspec.structs import replace

from trainstat.catalog import METRICS
from trainstat.model.snapshot import Snapshot
from trainstat.model.values import Values, merge, metric_of


def choose(claims: list[Snapshot]) -> list[Snapshot]:
    """Of the snapshots with one run and rank, those that make up the rank, the main one first."""
    latest = max(claims, key=_recency)
    if latest.launch is None:
        return [latest]
    launched = [s for s in claims if s.launch and s.launch.id == latest.launch.id]
    printed = [s for s in launched if s.launch and s.launch.printed]
    own = [s for s in launched if s.launch and not s.launch.printed]
    return [max(own, key=_recency), *printed] if own else printed


def add_up(main: Snapshot, *others: Snapshot) -> Snapshot:
    if not others:
        return main
    names: dict[str, Values] = {}
    errors: Counter[str] = Counter()
    for part in (*others, main):  # the last one's gauges win
        errors.update(part.errors)
        for name, values in part.values.items():
            known: Values = {METRICS[m]: value for m, value in values.items() if m in METRICS}
            merge(names.setdefault(name, {}), known)
    totals = {n: {metric_of(key).name: v for key, v in names[n].items()} for n in names}
    return replace(main, values=totals, errors=dict(errors))


def _recency(snapshot: Snapshot) -> float:
    """The highest wins: a running rank, or else the latest to end or to start tentatively."""
    if snapshot.tentative_since is not None:
        return snapshot.tentative_since
    return math.inf if snapshot.state == "running" else snapshot.heartbeat
