"""The phrases that findings, the summary and the terminal view share."""

from collections.abc import Sequence

from trainstat.diagnosis.trail import Trail
from trainstat.model.ending import Ending
from trainstat.model.snapshot import Activity

_LISTED = 6
_ENDINGS = {
    "completed": "completed",
    "stopped": "was stopped by {}",
    "exception": "raised {}",
    "exit_status": "exited with status {}",
    "signal": "was killed by {}",
    "out_of_memory": "was killed for lack of memory",
}


def ending(how: Ending) -> str:
    unknown = "died of an unknown cause" if how.state == "died" else "finished"
    return _ENDINGS.get(how.reason, unknown).format(how.detail)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    return f"{count / 2**20:.0f} MiB" if count < 2**30 else f"{count / 2**30:.1f} GiB"


def ranks(labels: Sequence[str]) -> str:
    """Such as "Rank 2", "Ranks 0 and 1" or "Ranks 0, 1, 2, 3, 4 and 58 more"."""
    if len(labels) == 1:
        return f"Rank {labels[0]}"
    if len(labels) > _LISTED:
        labels = [*labels[: _LISTED - 1], f"{len(labels) - _LISTED + 1} more"]
    return f"Ranks {', '.join(labels[:-1])} and {labels[-1]}"


def who(culprit: Trail | None) -> str:
    return f"Rank {culprit.rank}" if culprit else "Every rank"


def waiting(trails: Sequence[Trail]) -> str:
    verb = "waits" if len(trails) == 1 else "wait"
    return f"{ranks([trail.rank for trail in trails])} {verb} for it." if trails else ""


def where(activity: Activity) -> str:
    """Such as ", in backward, at model.py:88", as far as that is known."""
    place = activity.stack and activity.stack.place()
    return (f", in {activity.phase}" if activity.phase else "") + (f", at {place}" if place else "")


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey instead of showing."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
