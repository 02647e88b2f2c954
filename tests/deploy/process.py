"""A made-up rank as its server sees it: from its own series, through snapshots, to its facts."""

from collections import defaultdict

from trainstat import catalog
from trainstat.diagnosis import facts
from trainstat.diagnosis.trail import Trail
from trainstat.model.ending import Ending
from trainstat.model.facts import shifted
from trainstat.model.identity import Identity
from trainstat.model.snapshot import Activity, Point, Snapshot
from trainstat.model.values import Histogram
from trainstat.outputs import fact_series

HEARTBEAT, STEP_SECONDS = "rank_heartbeat_timestamp_seconds", "training_step_duration_seconds_sum"


def at(value, t):
    return value(t) if callable(value) else value


class Process:
    def __init__(self):
        self.series, self.options = [], None  # its facts reach Prometheus as its heartbeat does
        self.facts = {}  # by time, on a true clock

    def add(self, metric, labels, value, **options):
        self.series.append((metric, {key: str(text) for key, text in labels.items()}, value))
        if self.options is None or metric == HEARTBEAT:
            self.options = options

    def play(self, run, rank, times):
        """Each fact's values by time."""
        start = next((end for begin, end in self.options["gaps"] if begin == 0), 0)
        found, trail, before, ahead = defaultdict(dict), None, {}, None
        for t in (t for t in times if t >= start):
            now = {(m, *x.items()): at(value, t) for m, x, value in self.series}
            now = {key: value for key, value in now.items() if value is not None}
            for key in [key for key in now if key[0] == STEP_SECONDS and key in before]:
                count = (key[0].replace("_sum", "_count"), *key[1:])
                now[key] = now[key] if now[count] != before[count] else before[key]  # a step ends
            heartbeat = now.get((HEARTBEAT,), 60 * t)
            ahead = heartbeat - 60 * t if ahead is None else ahead
            snapshot = _snapshot(Identity(run, rank, "node", None), heartbeat, now, before)
            has_restarted = any(
                k[0].endswith("_total") and x < before.get(k, 0) for k, x in now.items()
            )
            if trail is None or has_restarted or (not trail.is_running and not snapshot.ending):
                trail = Trail(snapshot)
            else:
                trail.add(snapshot)
            known, before = facts.of(trail), now
            self.facts[t] = shifted(known, -ahead)
            for metric, labels, value in fact_series.of_rank(run, known, 60 * t + ahead):
                own = tuple(item for item in labels.items() if item[0] not in ("run", "rank"))
                found[metric.name.removeprefix("trainstat_"), own][t] = value
        return found


def _snapshot(identity, heartbeat, now, before):
    values, samples, rises, state, how = defaultdict(dict), [], {}, "running", None
    for key, value in now.items():
        name, labels = f"trainstat_{key[0]}", dict(key[1:])
        if name == catalog.RANK_STATE.name:
            state = labels["state"] if value else state
        elif name == catalog.RANK_EXIT_INFO.name:
            how = labels["reason"], labels.get("detail", "")
        elif name.endswith("_count"):
            total = now.get((key[0].replace("_count", "_sum"), *key[1:]), 0.0)
            values[labels["name"]][name.removesuffix("_count")] = Histogram((int(value),), total)
        elif [*labels] == ["name"]:
            values[labels["name"]][name] = value
        else:
            samples.append(Point(name, labels, value))
        if name == catalog.PHASE_SECONDS.name:
            rises[labels["phase"]] = value - before.get(key, 0)
    time, by_peer = (
        now.get(("rank_exit_timestamp_seconds",)),
        now.get(("rank_exit_caused_by_peer",)),
    )
    ending = Ending(state, *(how or ("unknown", "")), time, bool(by_peer))
    is_stage = ("pipelined",) in now
    phase = max(rises, key=rises.get, default=None)
    return Snapshot(
        *(identity, "0", state, heartbeat, dict(values), {}, tuple(samples)),
        None if state == "running" else ending,
        activity=Activity(phase, pipelined=is_stage),
    )
