"""A loss that is NaN or infinite. Other values may be: GradScaler expects such gradients."""

import re
from collections.abc import Iterator

from trainstat import catalog
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.trail import Trail
from trainstat.model.facts import Symptom
from trainstat.model.finding import Finding

# Not `loss_scale`, nor `best_loss`, which often starts at infinity. The page uses this pattern too.
LOSS_KEY = re.compile(r"^(?!.*(scale|best|min_)).*loss", re.IGNORECASE)
RECENT_SECONDS = 20.0  # for which a loss that has recovered is still reported
_SPREAD_SECONDS = 4.0  # and two steps: by then, shared gradients have taken it to every rank


def is_loss(key: str) -> bool:
    return LOSS_KEY.match(key) is not None


def symptom(trail: Trail) -> Symptom | None:
    """Its value is how often the loss was bad."""
    if (loss := _bad_loss(trail)) is None:
        return None
    count, since, _ = trail.nonfinite[loss]
    return Symptom("nonfinite", since, count, *loss)


def find(job: Job) -> Iterator[Finding]:
    bad = {rank: loss for rank in job.ranks if (loss := rank.symptom("nonfinite"))}
    if not bad:
        return
    ranks = sorted(bad, key=lambda rank: bad[rank].since)
    may_spread = len(job.ranks) > 1 and job.running and not job.is_everyone(bad)
    spreading = min(_SPREAD_SECONDS + 2 * job.step_seconds, RECENT_SECONDS - 5)
    if may_spread and job.now - bad[ranks[0]].since < spreading:
        return
    for culprits in job.blame(ranks):
        loss = bad[culprits.seen]
        times = "once" if loss.value == 1 else f"{loss.value:,.0f} times"
        yield job.finding(
            "nonfinite",
            culprits.ranks,
            loss.since,
            f"{culprits.who} «has had|had» a NaN or infinite {loss.key} in {loss.name},",
            f"{times}« so far|».",
            "Check the batch, the learning rate and the precision;",
            "if it «lasts|lasted», go back to a checkpoint.",
            name=loss.name,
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
