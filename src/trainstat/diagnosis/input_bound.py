"""A loop that spends its time waiting for data."""

from collections.abc import Iterator

from trainstat import catalog
from trainstat.diagnosis import slices, words
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.slices import Slice
from trainstat.diagnosis.trail import Trail
from trainstat.model.finding import Finding

SHARE = 0.5  # of the training time, in each slice
_ALIKE = 0.35  # if every rank waits at least this share, the finding names the run


def find(job: Job) -> Iterator[Finding]:
    trails = job.reporting
    if not (recent := slices.latest(trails)):
        return
    whole = slices.whole(recent)
    shares = _waiting(trails, whole)
    bound = [trail for trail in trails if shares[trail] >= SHARE]
    for piece in recent:
        if bound:
            in_piece = _waiting(trails, piece)
            bound = [trail for trail in bound if in_piece[trail] >= SHARE]
    for culprit, trail in job.blame(bound, [t for t in trails if shares[t] >= _ALIKE]):
        share = shares[trail] if culprit else sum(shares.values()) / len(shares)
        yield job.finding(
            "input_bound",
            culprit,
            whole.start,
            f"{words.who(culprit)} «waits|waited» for data {share:.0%} of the time",
            f"in the last {words.duration(whole.end - whole.start)} of training steps.",
            "Give the loader more workers, prepare the data ahead, or move it to faster storage.",
            phase="data",
        )


def _waiting(trails: list[Trail], piece: Slice) -> dict[Trail, float]:
    shares = {}
    for trail, phases in zip(trails, slices.training(trails, piece)[0], strict=True):
        # A rank without phases, as of release 0.1.0, still times its loop's wait.
        waited = trail.table.increase((catalog.DATA_WAIT, trail.loop), piece.start, piece.end)
        shares[trail] = phases.get("data", min(waited / (piece.end - piece.start), 1.0))
    return shares
