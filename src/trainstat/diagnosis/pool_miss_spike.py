"""A pool that misses far more than it used to."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from msgspec import Struct

from trainstat import catalog
from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import Trail
from trainstat.model.facts import Facts, Symptom
from trainstat.model.finding import Finding

PATIENCE = 25.0
# Misses may come evenly or in bursts. So the history is cut three ways: the least seconds in a
# stretch, and how many in a row must be high.
_CUTS = ((5.0, 1), (15.0, 4), (60.0, 3))
_REQUESTS, _MISSES = 5.0, 1.0  # the least a second. The share of a trickle means nothing.
_LEAST_REQUESTS = 50  # in a stretch
_HISTORY_SECONDS = 300.0  # after which a pool has filled, and its usual share is known
_YOUNG_SHARE = 0.2  # the least until then
_USUAL_SECONDS = 120.0  # in a stretch from which that is taken, so that noise does not lower it
_STALE_SECONDS = 150.0  # since the pool's last request

_Report = tuple[float, float, float]  # a time, and the requests and misses until then


class _Stretch(Struct, frozen=True):
    start: float
    end: float
    requests: float
    misses: float

    @property
    def share(self) -> float:
        return self.misses / self.requests


def symptom(trail: Trail, name: str) -> Symptom | None:
    """Its value is the share of requests that miss."""
    now = trail.latest.heartbeat
    misses = trail.table.increase((catalog.POOL_MISSES, name), now - _STALE_SECONDS, now)
    if misses < _MISSES * PATIENCE / 2:
        return None
    reports, limits = _reports(trail, name), trail.thresholds
    if is_young := reports[-1][0] - reports[0][0] < _HISTORY_SECONDS:
        shares = sorted(stretch.share for stretch in _cut(reports, _CUTS[0][0]))
        usual = shares[len(shares) >= 20] if shares else 1.0  # one lucky stretch is no standard
    else:
        shares = sorted(stretch.share for stretch in _cut(reports, _USUAL_SECONDS))
        usual = shares[len(shares) // 8] if shares else 1.0
    floor = max(limits.pool_miss_share, _YOUNG_SHARE * is_young)
    least = max(floor, min(limits.pool_miss_factor * usual, usual + 0.3))

    def is_high(stretch: _Stretch) -> bool:
        seconds = stretch.end - stretch.start
        is_busy = stretch.requests >= _REQUESTS * seconds and stretch.misses > _MISSES * seconds
        return is_busy and stretch.share > least

    spikes = []
    for seconds, count in _CUTS[: 1 if is_young else None]:
        if len(high := [*takewhile(is_high, _cut(reports, seconds))]) >= count:
            # A blip can lie across the first two, however long they are.
            lasted = high[0].end - high[-2].end + 2 * seconds if high[1:] else seconds
            spikes.append((lasted, high[-1].start, high[0]))
    if not spikes:
        return None
    lasted, since, latest = max(spikes, key=lambda spike: spike[0])
    is_sure = latest.end - since >= PATIENCE
    return Symptom("pool_miss_spike", since, latest.share, name, None, usual, is_sure, lasted)


def find(job: Job) -> Iterator[Finding]:
    pools: defaultdict[str | None, dict[Facts, Symptom]] = defaultdict(dict)
    for rank in job.reporting:
        for each in rank.symptoms:
            if each.cause == "pool_miss_spike":
                pools[each.name][rank] = each
    for name, spikes in pools.items():
        for culprits in job.blame([rank for rank in spikes if spikes[rank].is_sure], spikes):
            spike = spikes[culprits.seen]
            yield job.finding(
                "pool_miss_spike",
                culprits.ranks,
                spike.since,
                f"{words.whose(culprits.who, f'pool {name}')} «misses|missed»",
                f"{_percent(spike.value)} of its requests, against {_percent(spike.usual)} before.",
                "Look for tensor sizes that began to vary, or code that clears the pool.",
                name=name,
            )


def _percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.0%}"


def _reports(trail: Trail, name: str) -> list[_Report]:
    """The moments at which the pool's counts had risen, from where its history begins."""
    hits = dict(trail.table.points((catalog.POOL_HITS, name)))
    reports = [(trail.started, 0.0, 0.0)]
    for time, missed in trail.table.points((catalog.POOL_MISSES, name)):
        if (requests := missed + hits.get(time, 0.0)) > reports[-1][1]:
            reports.append((time, requests, missed))
    return reports


def _cut(reports: list[_Report], seconds: float) -> Iterator[_Stretch]:
    """The latest first. Each lies between two reports."""
    end, all_requests, all_missed = reports[-1]
    for time, requests, missed in reversed(reports):
        if all_requests - requests >= _LEAST_REQUESTS and end - time >= seconds:
            yield _Stretch(time, end, all_requests - requests, all_missed - missed)
            end, all_requests, all_missed = time, requests, missed
