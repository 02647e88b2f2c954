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
    everyone = job.is_everyone(quiet)
    for trail in overdue[:1] if everyone else overdue:
        culprit, since = None if everyone else trail, trail.latest.heartbeat
        yield job.finding(
            "silent",
            culprit,
            since,
            f"{words.who(culprit)} lives, but has not reported for "
            f"{words.duration(job.now - since)}.",
            words.waiting(waiters),
            "It is suspended, stuck in code that holds the GIL, or cannot write its snapshot:",
            "look with `ps` and `py-spy dump`.",
        )
