"""Of ranks that may all be waiting for another, the one that is not."""

from collections import Counter

from trainstat.diagnosis.trail import COMMUNICATION, Trail, may_hide_wait
from trainstat.model.snapshot import Activity

DEVICE_ADVICE = (
    "Its GPU «does|did» not finish that work: look for an Xid in the kernel's log of its node, and "
    "for a kernel that can loop for ever."
)


def find(ranks: dict[Trail, Activity]) -> Trail | None:
    """The only rank that is not blocked in a collective, or not where all the others are."""
    unseen = [trail for trail, activity in ranks.items() if may_hide_wait(activity)]
    unblocked = [t for t in ranks if ranks[t].phase != COMMUNICATION and t not in unseen] or unseen
    if len(unblocked) == 1 < len(ranks):
        return unblocked[0]
    if unseen or any(activity.device and activity.device.is_busy for activity in ranks.values()):
        return None  # hosts run ahead of their GPUs, and stop wherever they happen to be
    stacks = Counter(activity.stack for activity in ranks.values())
    odd = [trail for trail, activity in ranks.items() if stacks[activity.stack] == 1]
    alike = len(stacks) == 2 and not any(activity.pipelined for activity in ranks.values())
    return odd[0] if alike and len(odd) == 1 else None


def reason(culprit: Activity) -> str | None:
    is_stuck = culprit.device and culprit.device.is_busy and culprit.phase != COMMUNICATION
    return "device" if is_stuck else None
