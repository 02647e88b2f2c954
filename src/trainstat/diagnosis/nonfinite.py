"""A loss that is NaN or infinite. Other values may be: GradScaler expects such gradients."""

import re
from collections.abc import Iterator

from trainstat import catalog
from trainstat.diagnosis import words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import Trail
from trainstat.model.finding import Finding

# Not `loss_scale`, nor `best_loss`, which often starts at infinity. The page uses this pattern too.
LOSS_KEY = re.compile(r"^(?!.*(scale|best|min_)).*loss", re.IGNORECASE)
RECENT_SECONDS = 20.0  # for which a loss that has recovered is still reported
_SPREAD_SECONDS = 4.0  # and two steps: by then, shared gradients have taken it to every rank


def is_loss(key: str) -> bool:
    return LOSS_KEY.match(key) is not None


def find(job: Job) -> Iterator[Finding]:
    bad = {trail: loss for trail in job.trails if (loss := _bad_loss(trail))}
    if not bad:
        return
    first = min(bad, key=lambda trail: trail.nonfinite[bad[trail]][1])
    everyone = job.is_everyone([*bad])
    age = job.now - first.nonfinite[bad[first]][1]
    may_spread = len(job.trails) > 1 and job.running and not everyone
    if may_spread and age < min(_SPREAD_SECONDS + 2 * (job.step_seconds or 0), RECENT_SECONDS - 5):
        return
    for culprit, trail in job.blame([first] if everyone else [*bad], [*bad]):
        name, key = bad[trail]
        count, since, _ = trail.nonfinite[name, key]
        times = "once" if count == 1 else f"{count:,.0f} times"
        yield job.finding(
            "nonfinite",
            culprit,
            since,
            f"{words.who(culprit)} «has had|had» a NaN or infinite {key} in {name},",
            f"{times}« so far|».",
            "Check the batch, the learning rate and the precision;",
            "if it «lasts|lasted», go back to a checkpoint.",
            name=name,
        )


def _bad_loss(trail: Trail) -> tuple[str, str] | None:
    """The loop and key that went bad first, or of two that did so together, most often."""
    losses = [(name, key) for name, key in trail.nonfinite if is_loss(key)]
    losses.sort(key=lambda loss: (trail.nonfinite[loss][1], -trail.nonfinite[loss][0]))
    finite = trail.labelled(catalog.SCALAR, "name", "key") if losses else {}
    for loss in losses:
        if loss not in finite or trail.latest.heartbeat - trail.nonfinite[loss][2] < RECENT_SECONDS:
            return loss
    return None
