"""Why an exception ended this process, by its text and by what the system says just then."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from trainstat.model import reasons
from trainstat.runtime import cgroups, threads

_FULL = "_trainstat_full"  # on an exception: the evidence that its disk was full
_MIB = 2**20
_SHARED_MEMORY = "/dev/shm"
_MAX_TEXT, _MAX_PARTS = 20_000, 8
_PATIENCE_SECONDS = 1.0  # with a file system on which a write has just failed

_kills: deque[tuple[str, int | None]] = deque(maxlen=3)


def count_kills(counter: str) -> None:
    """Called every few seconds, so that a recent kill for memory can be told from an old one."""
    _kills.append((counter, cgroups.kills(counter)))


def failed_to_write(error: BaseException, file: str) -> None:
    """`torch.save` does not say why."""
    found, folder = list[str](), os.path.dirname(file) or "."
    with suppress(RuntimeError):  # out of threads
        look = threads.start(lambda: found.append(_shortage(folder, 16 * _MIB)), "trainstat-disk")
        if look(_PATIENCE_SECONDS) and found[0]:
            vars(error)[_FULL] = found[0]


def explain(chain: list[BaseException]) -> tuple[str | None, str]:
    """The reason, and a sentence with the system's evidence for it."""
    if isinstance(chain[0], TypeError | NameError | AttributeError):
        chain = chain[:1]  # a bug in the code that handles the rest
    texts = [_text(part) for error in chain for part in (error, *_parts(error))]
    why, said = reasons.of_errors(texts), " ".join(texts)
    if why == "loader_worker" and "signal: Killed" in said and _was_killed_for_memory():
        return "host_memory", "The kernel killed the worker for lack of memory."
    # Shared memory is given out as it is touched, and a bus error is how that fails.
    if why == "shared_memory" or "Bus error" in said or "creating shared memory segment" in said:
        if proof := _shortage(_SHARED_MEMORY, 256 * _MIB):
            return "shared_memory", proof
    elif why is None and (full := [vars(error)[_FULL] for error in chain if _FULL in vars(error)]):
        return "disk_full", full[0]
    return why, ""


def _parts(error: BaseException) -> Iterator[BaseException]:
    """Those of an exception group, or of all ranks' in a distributed checkpoint."""
    parts = error.args[1] if len(error.args) == 2 else ()
    parts = parts.values() if type(parts) is dict else parts if type(parts) is list else ()
    firsts = (part[0] if type(part) is tuple and part else part for part in parts)
    return (part for part in islice(firsts, _MAX_PARTS) if isinstance(part, BaseException))


def _text(error: BaseException) -> str:
    """Not `str(error)`, which would run the job's code."""
    file = error.filename if isinstance(error, OSError) else None
    parts = (part[:_MAX_TEXT] for part in (file, *error.args) if isinstance(part, str))
    return f"{','.join(kind.__name__ for kind in type(error).__mro__)}: {' '.join(parts)}"


def _was_killed_for_memory() -> bool:
    counter, before = _kills[0] if _kills else ("", None)
    return before is not None and (cgroups.kills(counter) or 0) > before


def _shortage(folder: str, least: int) -> str:
    """A sentence, if fewer bytes are free there."""
    with suppress(OSError, ValueError):
        system, name = os.statvfs(folder), ascii(os.path.abspath(folder))[1:-1][-100:]
        free, size = system.f_bavail * system.f_frsize, system.f_blocks * system.f_frsize
        if free < least:
            return f"{name} had {free // _MIB:,} of {size // _MIB:,} MiB free."
    return ""
