"""For how long a rank may go without progress, or without a report, and be healthy."""

import re
from itertools import takewhile

from trainstat import catalog
from trainstat.diagnosis.trail import IN_A_STEP, SET_ASIDE, Trail
from trainstat.model.facts import NEVER, Patience

LONG_SECONDS = 600.0  # for a rank that shows signs of work, or whose steps we have yet to see
_PAGE_SECONDS = 5.0  # after the finding, within a step
_PAGE_ELSEWHERE_SECONDS = 1200.0  # at the least, outside the steps of a running loop
_BUSY_CORES = 0.1
_PROCESS_MODULES = re.compile(r"/(subprocess\.py|multiprocessing/|concurrent/futures/)")


def without_report(trail: Trail) -> float:
    return NEVER if trail.activity.interactive else _usual(trail)


def without_progress(trail: Trail) -> Patience:
    """More for signs of work, slow steps, and a phase in which the rank has twice paused."""
    activity, now = trail.activity, trail.latest.heartbeat
    if activity.interactive and activity.phase not in IN_A_STEP and not trail.is_waiting:
        return Patience()
    cores = trail.table.increase((catalog.RANK_CPU, None), now - 20, now) / 20
    computes = (activity.phase in SET_ASIDE or _joins_child(trail)) and cores > _BUSY_CORES
    works = activity.working or activity.phase in ("compile", None)
    pauses = trail.pauses.get(activity.phase, [])
    awaited = max(
        _usual(trail),
        LONG_SECONDS if works or (computes and not trail.is_waiting) else 0,
        1.5 * pauses[0] if pauses[1:] else 0,
    )
    loop = trail.counted_loop()
    planned = trail.value(catalog.PLANNED_STEPS, loop)
    is_done = planned is not None and (trail.value(catalog.GLOBAL_STEP, loop) or 0) >= planned
    # Before the first step and after the last, nothing says how long a pause should take.
    may_pause = trail.step_seconds is None or is_done
    in_step = trail.in_loop and trail.step_seconds and activity.phase in (*IN_A_STEP, "other")
    in_step = in_step or activity.phase is None  # its loop is open, and no more is known
    page = awaited + _PAGE_SECONDS if in_step else max(awaited, _PAGE_ELSEWHERE_SECONDS)
    return Patience(awaited, max(awaited, LONG_SECONDS) if may_pause else awaited, page)


def _usual(trail: Trail) -> float:
    return max(trail.thresholds.hang_seconds, 2 * (trail.step_seconds or 0))


def _joins_child(trail: Trail) -> bool:
    """Whether it waits for another process, which may be loading what it will train on."""
    stack = trail.activity.stack
    inner = takewhile(lambda frame: frame.library, reversed(stack.frames if stack else ()))
    return trail.activity.phase == "other" and any(_PROCESS_MODULES.search(f.file) for f in inner)
