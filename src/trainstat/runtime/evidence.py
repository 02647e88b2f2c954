"""Why an exception ended this process, by its text and by what the system says just then."""

import os
from collections import deque
from contextlib import suppress

from trainstat.model import reasons
from trainstat.runtime import cgroups

TARGET = "_trainstat_target"  # on an exception: the file that was being saved
_MIB = 2**20
_SHARED_MEMORY = "/dev/shm"
_MAX_TEXT = 20_000

_kills: deque[tuple[str, int | None]] = deque(maxlen=3)


def count_kills(counter: str) -> None:
    """Called every few seconds, so that a recent kill for memory can be told from an old one."""
    _kills.append((counter, cgroups.kills(counter)))


def explain(chain: list[BaseException]) -> tuple[str | None, str]:
    """The reason, and a sentence with the system's evidence for it."""
    texts = [_text(error) for error in chain]
    why, said = reasons.of_errors(texts), " ".join(texts)
    with suppress(OSError):
        if why == "loader_worker" and "signal: Killed" in said and _was_killed_for_memory():
            return "host_memory", "The kernel killed the worker for lack of memory."
        # Shared memory is given out as it is touched, and a bus error is how that fails.
        if why == "loader_worker" and "Bus error" in said and _free(_SHARED_MEMORY) < 256 * _MIB:
            return "shared_memory", _space(_SHARED_MEMORY)
        if why == "shared_memory":
            return why, _space(_SHARED_MEMORY)
        # `torch.save` says only that a write failed.
        for target in filter(None, (vars(error).get(TARGET) for error in chain)):
            if why is None and _free(folder := os.path.dirname(target) or ".") < 16 * _MIB:
                return "disk_full", _space(folder)
    return why, ""


def _text(error: BaseException) -> str:
    """Not `str(error)`, which would run the job's code."""
    file = error.filename if isinstance(error, OSError) else None
    parts = (part[:_MAX_TEXT] for part in (file, *error.args) if isinstance(part, str))
    return f"{type(error).__name__}: {' '.join(parts)}"


def _was_killed_for_memory() -> bool:
    counter, before = _kills[0] if _kills else ("", None)
    return before is not None and (cgroups.kills(counter) or 0) > before


def _free(folder: str) -> int:
    system = os.statvfs(folder)
    return system.f_bavail * system.f_frsize


def _space(folder: str) -> str:
    system, name = os.statvfs(folder), ascii(os.path.abspath(folder))[1:-1][-100:]
    size = system.f_blocks * system.f_frsize // _MIB
    return f"{name} had {_free(folder) // _MIB:,} of {size:,} MiB free."
