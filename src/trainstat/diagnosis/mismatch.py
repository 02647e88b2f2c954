"""Ranks that all wait, in collectives that can never meet."""

from collections import defaultdict

from trainstat.diagnosis import words
from trainstat.diagnosis.collectives import OF_GROUP
from trainstat.diagnosis.job import Job
from trainstat.model.facts import BLOCKED, Facts, Stall
from trainstat.model.finding import Finding
from trainstat.model.reasons import NEXT_STEPS


def explain(job: Job, waits: dict[Facts, Stall]) -> Finding | None:
    """`waits` has every rank that is left."""
    sides: defaultdict[str, list[Facts]] = defaultdict(list)
    for rank, stall in waits.items():
        # A host runs ahead of its GPU, so its stack is no evidence there.
        if stall.stance != BLOCKED or stall.on_device or rank.pipelined or not stall.collective:
            return None
        sides[stall.collective].append(rank)
    if len(sides) != 2 or not job.is_whole:
        return None
    few, many = sorted(sides.values(), key=len)
    if few[1:] and len({name.partition(OF_GROUP)[2] for name in sides}) > 1:
        return None  # each group may be complete, and stuck for another reason
    odd, usual = waits[few[0]], waits[many[0]]
    seconds = words.duration(min(stall.seconds for stall in waits.values()))
    return job.finding(
        "hang",
        few if len(few) < len(many) else (),
        max(stall.since for stall in waits.values()),
        f"{words.ranks(few)} «{'have' if few[1:] else 'has'} waited|waited» for {seconds} in",
        f"{odd.collective}{words.where(None, odd.place)}, and {words.ranks(many).lower()} in",
        f"{usual.collective}{words.where(None, usual.place)}.",
        NEXT_STEPS["mismatch"],
        phase=odd.phase,
        reason="mismatch",
    )
