"""A command's runs with the other machines' ranks, as far as a record has them."""

import math

from msgspec import Struct
from msgspec.structs import replace

from trainstat.cluster import merge, record
from trainstat.cluster.merge import Answer
from trainstat.diagnosis.job import Job
from trainstat.model.finding import HALTING
from trainstat.model.report import Report
from trainstat.model.status import Run
from trainstat.runtime import clock


class Attempt(Struct, frozen=True):
    own: Run  # with this command's ranks alone
    whole: Run
    job: Job

    @property
    def has_others(self) -> bool:
        return len(self.whole.ranks) > len(self.own.ranks)

    @property
    def is_steady(self) -> bool:
        """Whether it runs on with all of its ranks, so that the judge looks for every cause."""
        halts = any(finding.cause in HALTING for finding in self.whole.findings)
        return self.job.is_intact and not halts


def judge(own: Report, others: list[Answer]) -> tuple[list[Attempt], list[Run]]:
    """This command's attempts, the earliest first, and all that the record knows of."""
    now, attempts = clock.wall(), []
    found = merge.attempts([Answer("", own, own.time), *others], now)
    for part in sorted(own.parts, key=lambda part: part.run.started):
        run, job = min(found, key=lambda each: _apart(part.run, each[0]))
        if _apart(part.run, run) >= record.STALE_SECONDS:
            [(run, job)] = merge.attempts([Answer("", replace(own, parts=(part,)), own.time)], now)
        attempts.append(Attempt(part.run, run, job))
    return attempts, [run for run, _ in found]


def _apart(own: Run, run: Run) -> float:
    """Another attempt can have the same rank with the same process id, but not the same start."""
    first = own.ranks[0]
    starts = (
        rank.started or run.started
        for rank in (run.ranks if run.name == own.name else ())
        if (rank.rank, rank.host, rank.pid) == (first.rank, first.host, first.pid)
    )
    return min((abs(start - (first.started or own.started)) for start in starts), default=math.inf)
