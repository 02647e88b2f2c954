"""One run, from its first rank's arrival to its last one's end."""

import os

from msgspec.structs import replace

from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.rules import diagnose
from trainstat.diagnosis.table import Table
from trainstat.diagnosis.trail import Trail
from trainstat.model.finding import HALTING, Finding, gravest_first
from trainstat.model.snapshot import Snapshot
from trainstat.model.status import Run
from trainstat.outputs.status import charts, runs

MAX_CLEARED = 100
_CHART_SECONDS = 1.9
_DIAGNOSIS_SECONDS = 4.9  # when nobody asks


class RunHistory:
    def __init__(self, name: str) -> None:
        self.name, self.id = name, os.urandom(6).hex()
        self.trails: dict[str, Trail] = {}
        self.findings: tuple[Finding, ...] = ()
        self._cleared: dict[tuple[object, ...], Finding] = {}  # the latest of each kind
        self._charted = Table()
        self._diagnosed = 0.0

    @property
    def has_ended(self) -> bool:
        return not any(trail.is_running for trail in self.trails.values())

    @property
    def cleared(self) -> list[Finding]:
        return [words.in_tense(finding, past=True) for finding in self._cleared.values()]

    def add(self, snapshot: Snapshot, now: float) -> None:
        if (trail := self.trails.get(snapshot.identity.rank)) is None:
            self.trails[snapshot.identity.rank] = Trail(snapshot)
        elif snapshot != trail.latest:
            if snapshot.state != trail.latest.state:
                if all(each.is_running for each in self.trails.values()):
                    self._diagnose(now)  # the last chance to see what the run ends with
                self._diagnosed = 0.0
            trail.add(snapshot)

    def keep_up(self, now: float) -> None:
        """Do what is due whether or not anyone looks."""
        times = self._charted.times
        if not self.has_ended and not (times and 0 <= now - times[-1] < _CHART_SECONDS):
            charts.note(self._charted, self._job(now).reporting, now)
        if not 0 <= now - self._diagnosed < _DIAGNOSIS_SECONDS:
            self._diagnose(now)

    def describe(self, now: float) -> Run:
        self._diagnose(now)
        findings = tuple(words.in_tense(f, past=self.has_ended) for f in self.findings)
        return runs.describe(self._job(now), self.id, findings, self._charted)

    def _job(self, now: float) -> Job:
        labels = sorted(self.trails, key=lambda label: (not label.isdecimal(), len(label), label))
        return Job(self.name, [self.trails[label] for label in labels], now)

    def _diagnose(self, now: float) -> None:
        job, self._diagnosed = self._job(now), now
        earlier = {_kind(finding): finding for finding in self.findings}
        found = {_kind(finding): finding for finding in diagnose(job)}
        # A rule looks back only so far, so the first report knows best when the cause began.
        for kind in found.keys() & earlier.keys():
            if found[kind].cause not in HALTING:
                found[kind] = replace(
                    found[kind], since=min(found[kind].since, earlier[kind].since)
                )
        # A crash is no longer found only when a later report has shown another rank to be first.
        gone = {k: f for k, f in earlier.items() if k not in found and f.cause != "crash"}
        # The rules cannot judge a run that goes down, so it keeps its findings. But one whose
        # ranks have all completed has come out of any hang.
        if job.is_ending:
            completed = all(trail.ending.reason == "completed" for trail in job.trails)
            found |= {k: f for k, f in gone.items() if not (completed and f.cause in HALTING)}
        self._cleared |= gone
        latest = [(kind, finding) for kind, finding in self._cleared.items() if kind not in found]
        self.findings, self._cleared = gravest_first(found.values()), dict(latest[-MAX_CLEARED:])


def _kind(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.rank, finding.name
