"""What a rank's own history says of its end."""

from trainstat.diagnosis import words
from trainstat.diagnosis.trail import SET_ASIDE, STEPS, Trail
from trainstat.model.facts import Stall

_FROZEN_SECONDS = 20.0


def fatal_wait(failed: Trail) -> Stall | None:
    """The wait in which the rank failed. It may have cleaned up for long since."""
    wait, trace, stack = failed.last_wait, failed.latest.traceback, failed.waited.stack
    # The step in which it failed is counted when the exception leaves the loop.
    if failed.is_running or not wait or (failed.table.get(STEPS) or 0) > failed.waited_after + 1:
        return None
    if trace and stack and stack.frames:
        return wait if stack.frames[-1] in trace.frames else None
    # NCCL's watchdog aborts the process, which leaves no traceback.
    gave_up = failed.ending.reason == "exception" or failed.ending.detail == "SIGABRT"
    return wait if gave_up and wait.until == failed.last_running.heartbeat else None


def frozen_seconds(trail: Trail) -> float | None:
    """Of a rank that was killed after it had long stood still, with no sign of work or waiting."""
    busy = trail.is_waiting or trail.activity.working or trail.activity.phase in SET_ASIDE
    seconds = trail.ended - trail.last_running.heartbeat + (0 if busy else trail.idle)
    is_long = seconds >= max(_FROZEN_SECONDS, 2 * (trail.step_seconds or 0))
    was_killed = (trail.ending.reason, trail.ending.detail) == ("signal", "SIGKILL")
    return seconds if was_killed and is_long else None


def evidence(trail: Trail) -> tuple[str | None, str]:
    """The phase in which the rank failed, and all that is known of the place and the error."""
    how, trace, last = trail.ending, trail.latest.traceback, trail.latest.activity
    if how.reason in ("signal", "out_of_memory") and last and (last.is_final or last.stack):
        return last.phase, words.where(last.phase, last.stack.place() if last.stack else None)
    if trace is None or how.reason not in ("exception", "exit_status"):
        return None, ""
    text = "" if trace.exception in (how.detail, "SystemExit") else f" after {trace.exception}"
    text += words.where(trace.phase, trace.place()).removeprefix(",")
    message = f": {trace.message.splitlines()[0].rstrip('.')}" if trace.message else ""
    return trace.phase, text + message
