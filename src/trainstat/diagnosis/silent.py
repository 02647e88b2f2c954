"""A rank whose process lives but has stopped reporting."""

from collections.abc import Iterator

from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import STALL_SECONDS
from trainstat.model.finding import Finding

PATIENCE = 40.0


def find(job: Job) -> Iterator[Finding]:
    patience = max(PATIENCE, 2 * (job.step_seconds or 0))
    reporting = job.reporting
    quiet = [trail for trail in job.running if trail not in reporting]
    overdue = [
        trail
        for trail in quiet
        if job.now - trail.latest.heartbeat >= patience and not trail.activity.interactive
    ]
    waiters = [trail for trail in reporting if trail.is_waiting and trail.idle >= STALL_SECONDS]
    for culprit, trail in job.blame(overdue, quiet):
        since = trail.latest.heartbeat
        yield job.finding(
            "silent",
            culprit,
            since,
            f"{words.who(culprit)} «lives|lived», but «has not reported|did not report» for "
            f"{words.duration(job.now - since)}.",
            words.waiting(waiters),
            "It «is|was» suspended, stuck in code that holds the GIL, or unable to write its",
            "snapshot: «look|next time look» with `ps` and `py-spy dump`.",
        )
