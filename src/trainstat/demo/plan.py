"""What one rank is asked to do, and when. Times count from the moment that all ranks are up."""

import math
import multiprocessing
import time
from dataclasses import dataclass


@dataclass
class Plan:
    steps: int | None = None
    duration: float | None = None
    save_every: int | None = None
    spike_after: float | None = None
    fault: str | None = None
    fault_after: float = 0.0
    began: float = math.inf
    stopped: bool = False

    def suffers(self, fault: str) -> bool:
        return fault == self.fault and self.is_past(self.fault_after)

    def has_ended(self) -> bool:
        launcher = multiprocessing.parent_process()
        orphaned = launcher is not None and not launcher.is_alive()
        return self.stopped or orphaned or self.is_past(self.duration)

    def is_past(self, seconds: float | None) -> bool:
        return seconds is not None and time.monotonic() - self.began >= seconds
