"""How a rank ended."""

import signal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

State = Literal["running", "finished", "died"]
STATES: tuple[State, ...] = ("running", "finished", "died")

_REQUESTS_TO_STOP = (signal.SIGTERM, signal.SIGINT)
# Schedulers warn of a pre-emption with the last two, which only a program that handles them heeds.
WARNINGS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")]
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class Ending(Struct, frozen=True):
    state: State
    reason: str  # not a Literal: a later release on the node may know more reasons
    detail: str = ""
    time: float | None = None  # when the failure began, where that is known
    by_peer: bool = False
    why: str | None = None  # a finding's reason, where the evidence decides
    proof: str = ""  # a sentence with the system's evidence for that


def of_status(status: int, time: float, *, out_of_memory: bool = False) -> Ending:
    """What a process's status says by itself. A negative one is a signal, as in `subprocess`."""
    if status == 0:
        return Ending("finished", "completed", "", time)
    if status > 0:
        return Ending("died", "exit_status", str(status), time)
    reason = "stopped" if -status in _REQUESTS_TO_STOP else "signal"
    name = _SIGNAL_NAMES.get(-status, str(-status))
    if out_of_memory:
        return Ending("died", "out_of_memory", name, time, why="host_memory")
    return Ending("died", reason, name, time)


def heeding(ending: Ending, warning: str | None) -> Ending:
    """A program that is warned and then leaves was stopped, whatever status asks for a requeue."""
    leaves = ending.reason in ("exit_status", "unknown")
    return Ending(ending.state, "stopped", warning, ending.time) if warning and leaves else ending


def settle(earlier: Ending | None, outcome: Ending) -> Ending:
    """The outcome decides the state, but a failure keeps the reason and time that it began with."""
    if earlier is None:
        return outcome
    if earlier.reason == "stopped":
        return replace(earlier, state=outcome.state)
    if outcome.reason == "unknown":
        return earlier if earlier.state == "died" else outcome
    if earlier.reason == outcome.reason and earlier.reason != "exception":
        return replace(earlier, detail=outcome.detail)
    failed_first = earlier.reason in ("exception", "exit_status")
    return earlier if failed_first and outcome.state == "died" else outcome
