"""A pool that misses far more than it used to."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from msgspec import Struct

from trainstat import catalog
from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import Trail
from trainstat.model.finding import Finding

PATIENCE = 25.0
LEAST_SHARE = 0.2  # of misses; and three times the usual share, or 0.3 above it
_REQUESTS, _SECONDS = 50, 5.0  # the least in a stretch
_STALE_SECONDS = 120.0  # since the pool's last request


class _Stretch(Struct, frozen=True):
    start: float
    end: float
    missed: float  # a share of its requests


class _Spike(Struct, frozen=True):
    since: float
    seconds: float
    missed: float
    usual: float


def find(job: Job) -> Iterator[Finding]:
    pools: defaultdict[str, dict[Trail, _Spike]] = defaultdict(dict)
    for trail in job.reporting:
        for name in trail.latest.values:
            if spike := _spike(trail, name):
                pools[name][trail] = spike
    for name, spikes in pools.items():
        lasting = [trail for trail, spike in spikes.items() if spike.seconds >= PATIENCE]
        for culprit, trail in job.blame(lasting, [*spikes]):
            spike = spikes[trail]
            yield job.finding(
                "pool_miss_spike",
                culprit,
                spike.since,
                f"{words.who(culprit)}'s pool {name} «misses|missed» {spike.missed:.0%}",
                f"of its requests, against {spike.usual:.0%} before.",
                "Look for tensor sizes that began to vary, or code that clears the pool.",
                name=name,
            )


def _spike(trail: Trail, name: str) -> _Spike | None:
    table, now = trail.table, trail.latest.heartbeat
    misses = table.increase((catalog.POOL_MISSES, name), now - _STALE_SECONDS, now)
    if misses < LEAST_SHARE * _REQUESTS:
        return None
    stretches = _stretches(trail, name)
    if (latest := next(stretches, None)) is None or latest.missed < LEAST_SHARE:
        return None
    known = [latest, *stretches]
    # The second best of a long history, so that one lucky stretch does not set the standard.
    usual = sorted(stretch.missed for stretch in known)[len(known) // 20 > 0]
    least = max(LEAST_SHARE, min(3 * usual, usual + 0.3))
    high = [*takewhile(lambda stretch: stretch.missed >= least, known)]
    if not high:
        return None
    return _Spike(high[-1].start, latest.end - high[-1].start, latest.missed, usual)


def _stretches(trail: Trail, name: str) -> Iterator[_Stretch]:
    """The pool's history, the latest first. Each stretch lies between two reports."""
    hits = dict(trail.table.points((catalog.POOL_HITS, name)))
    reports = [(trail.started, 0.0, 0.0)]
    for time, missed in trail.table.points((catalog.POOL_MISSES, name)):
        if (requests := missed + hits.get(time, 0.0)) > reports[-1][1]:
            reports.append((time, requests, missed))
    end, all_requests, all_missed = reports[-1]
    for time, requests, missed in reversed(reports):
        if all_requests - requests >= _REQUESTS and end - time >= _SECONDS:
            yield _Stretch(time, end, (all_missed - missed) / (all_requests - requests))
            end, all_requests, all_missed = time, requests, missed
