"""A rank whose process lives but has stopped reporting."""

from collections.abc import Iterator

from trainstat.diagnosis import words
from trainstat.diagnosis.job import QUIET_SECONDS, Job
from trainstat.model.facts import STALL_SECONDS
from trainstat.model.finding import Finding


def find(job: Job) -> Iterator[Finding]:
    quiet = [rank for rank in job.running if job.now - rank.heartbeat >= QUIET_SECONDS]
    overdue = [r for r in quiet if job.now - r.heartbeat >= max(r.silence, 2 * job.step_seconds)]
    waiting = words.waiting([r for r in job.reporting if r.is_waiting and r.idle >= STALL_SECONDS])
    for culprits in job.blame(overdue, quiet):
        since = culprits.seen.heartbeat
        yield job.finding(
            "silent",
            culprits.ranks,
            since,
            f"{culprits.who} «lives|lived», but «has not reported|did not report» for "
            f"{words.duration(job.now - since)}.",
            waiting,
            "It «is|was» suspended, stuck in code that holds the GIL, or unable to write its",
            "snapshot: «look|next time look» with `ps` and `py-spy dump`.",
        )
