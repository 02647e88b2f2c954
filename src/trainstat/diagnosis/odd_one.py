"""Of ranks that may all be waiting for another, the one that is not."""

from collections import Counter

from trainstat.model.facts import BLOCKED, PENDING, UNSEEN, Facts, Stall


def find(ranks: dict[Facts, Stall]) -> Facts | None:
    """The only rank that is not blocked in a collective, or not where all the others are."""
    unseen = [rank for rank, stall in ranks.items() if stall.stance == UNSEEN]
    unblocked = [rank for rank, stall in ranks.items() if stall.stance == PENDING] or unseen
    if len(unblocked) == 1 < len(ranks):
        return unblocked[0]
    if unseen or any(stall.on_device for stall in ranks.values()):
        return None  # hosts run ahead of their GPUs, and stop wherever they happen to be
    stacks = Counter(stall.stack for stall in ranks.values())
    odd = [rank for rank, stall in ranks.items() if stacks[stall.stack] == 1]
    alike = len(stacks) == 2 and not any(rank.pipelined for rank in ranks)
    return odd[0] if alike and len(odd) == 1 else None


def reason(culprit: Stall) -> str | None:
    return "device" if culprit.on_device and culprit.stance != BLOCKED else None
