"""Uneven shards: some ranks have come out of the training loop, and the others wait in a step."""

from trainstat import catalog
from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.model.finding import Finding

ADVICE = "Give every rank the same number of batches, or use DDP's `join`."


def explain(job: Job, since: float, seconds: float) -> Finding | None:
    """For a run in which every rank waits for another."""
    out = [trail for trail in job.trails if trail.in_loop is False]
    left = [trail for trail in job.trails if trail.in_loop]
    if not (out and left) or any(trail.activity.pipelined for trail in job.trails):
        return None
    # A `break` completes no epoch.
    done, due = (t.value(catalog.EPOCH_DURATION, t.loop) or 0 for t in (out[0], left[0]))
    what = "ran out of data" if done > due else "left the training loop"
    steps = out[0].value(catalog.STEP_DURATION, out[0].loop)
    odd = out if len(out) == 1 else left
    return job.finding(
        "hang",
        odd[0] if len(odd) == 1 else None,
        since,
        f"{words.ranks(out)} {what} after {steps or 0:,.0f} steps.",
        f"{words.ranks(left)} had more, and «{'have' if left[1:] else 'has'} waited|waited» in a "
        f"step for {words.duration(seconds)}.",
        ADVICE,
    )
