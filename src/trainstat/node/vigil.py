"""An on-demand server stays for a while after a failed run, so that its page can still be read."""

import os
import time
from contextlib import suppress
from pathlib import Path

from trainstat.model.finding import SEVERE
from trainstat.model.status import Run

SECONDS = 900.0
_NEWCOMER_SECONDS = 5.0  # in which a new job may ask for the port
_MARKER = "spare"  # there while only the vigil keeps the server; a byte in it asks for the port
# A scheduler may wait for a job's last process, and the next job may be another user's.
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "_CONDOR_JOB_AD")


def is_harmless() -> bool:
    return not any(name in os.environ for name in _SCHEDULERS)


def ask_to_leave(directory: Path) -> bool:
    """For a rank that wants other settings. False if the server is needed by others."""
    with suppress(OSError), open(directory / _MARKER, "r+b", buffering=0) as marker:
        return bool(marker.write(b"!"))
    return False


class Vigil:
    def __init__(self, directory: Path, seconds: float) -> None:
        self._marker, self._seconds = directory / _MARKER, seconds
        self._until = self._spare_at = 0.0
        self._failed: set[str] = set()
        self.end()  # a killed server may have left its marker

    def note(self, run: Run) -> None:
        has_failed = run.state == "died" or any(each.cause in SEVERE for each in run.findings)
        if has_failed and run.end and run.id not in self._failed:
            self._failed.add(run.id)
            self._until = time.monotonic() + self._seconds

    def keeps(self, *, is_needed: bool) -> bool:
        """Whether the server stays. `is_needed` says that it has live or lingering ranks."""
        now = time.monotonic()
        with suppress(OSError):
            if self._spare_at and self._marker.stat().st_size:
                return False
        with suppress(OSError):
            if not is_needed and now < self._until:
                self._spare_at = now
                self._marker.touch(0o600)
            elif self._spare_at and now - self._spare_at > _NEWCOMER_SECONDS:
                self._spare_at = 0.0
                self._marker.unlink()
        return is_needed or now < self._until

    def end(self) -> None:
        self._until = 0.0
        with suppress(OSError):
            self._marker.unlink()
