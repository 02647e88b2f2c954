"""The health of the ranks' GPUs, from NVIDIA's driver. It is never asked from within a rank.

Any call may block for good, so each GPU has a thread, and others only take what that last found.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from trainstat.model.gpu import Health, Incident
from trainstat.runtime import clock, threads

_LOOK_SECONDS = 1.0
_UNWANTED_SECONDS = 30.0  # then we let go of the driver, which cannot reset a GPU that is open
_MAX_GPUS, _MAX_INCIDENTS = 64, 8
# Those that NVIDIA's catalogue puts down to memory, NVLink, the bus or the GPU's own firmware.
_HARDWARE_XIDS = frozenset({48, 62, 64, 74, 79, 94, 95, 119, 120, 140, 143, 149})
# The bits of `nvmlClocksEventReasons`. A busy GPU is usually at its power cap and still near its
# highest clock, so the last two count only below `_LOW_CLOCK` of that.
_SLOWDOWNS = {0x60: "heat", 0x80: "its power supply", 0x08: "its hardware"}
_LIMITS = {0x04: "its power cap", 0x02: "a setting"}
_LOW_CLOCK = 0.6
_SLOW_LOOKS, _LOOKS = 10, 20


class Gpus:
    def __init__(self) -> None:
        self._watched: dict[str, _Gpu] = {}

    def health(self, uuid: str) -> Health:
        """Never waits. The first question about a GPU starts watching it."""
        self._watched = {key: gpu for key, gpu in self._watched.items() if gpu.is_wanted}
        if uuid not in self._watched and len(self._watched) < _MAX_GPUS:
            self._watched[uuid] = _Gpu()
            with suppress(RuntimeError):  # out of threads
                threads.start(partial(self._watched[uuid].watch, uuid), "trainstat-gpu")
        gpu = self._watched.get(uuid) or _Gpu()
        gpu.asked = time.monotonic()
        return gpu.health


class _Gpu:
    def __init__(self) -> None:
        self.health, self.asked = Health(), time.monotonic()
        self._nvml: Any = None
        self._errors: int | None = None
        self._slow: deque[bool] = deque(maxlen=_LOOKS)

    @property
    def is_wanted(self) -> bool:
        return time.monotonic() - self.asked < _UNWANTED_SECONDS

    def watch(self, uuid: str) -> None:
        with suppress(Exception):  # there is no driver, or it does not know this GPU
            import pynvml

            self._nvml = pynvml
            pynvml.nvmlInit()
            try:
                if device := self._ask(pynvml.nvmlDeviceGetHandleByUUID, uuid):
                    self._follow(device)
            finally:
                pynvml.nvmlShutdown()

    def _follow(self, device: object) -> None:
        nvml = self._nvml
        events = self._ask(nvml.nvmlEventSetCreate)
        self._ask(nvml.nvmlDeviceRegisterEvents, device, nvml.nvmlEventTypeXidCriticalError, events)
        while self.is_wanted:
            due = time.monotonic() + _LOOK_SECONDS
            self._look_at_memory(device)
            self._look_at_clock(device)
            while (left := due - time.monotonic()) > 0:
                if event := self._ask(nvml.nvmlEventSetWait_v2, events, int(1000 * left)):
                    self._note(f"had Xid {event.eventData}", event.eventData in _HARDWARE_XIDS)
                else:  # also at once, where events are not supported
                    threads.sleep(max(due - time.monotonic(), 0))
        self._ask(nvml.nvmlEventSetFree, events)

    def _look_at_memory(self, device: object) -> None:
        nvml, before = self._nvml, self._errors
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        if (errors := self._ask(nvml.nvmlDeviceGetTotalEccErrors, device, *kind)) is not None:
            self._errors = errors
            if before is not None and errors > before:
                self._note("had an uncorrected ECC error", True)

    def _look_at_clock(self, device: object) -> None:
        nvml = self._nvml
        bits = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, device) or 0
        now = self._ask(nvml.nvmlDeviceGetClockInfo, device, nvml.NVML_CLOCK_SM)
        most = self._ask(nvml.nvmlDeviceGetMaxClockInfo, device, nvml.NVML_CLOCK_SM)
        causes = _SLOWDOWNS | (_LIMITS if now and most and now < _LOW_CLOCK * most else {})
        cause = next((text for mask, text in causes.items() if bits & mask), None)
        self._slow.append(cause is not None)
        if cause and sum(self._slow) >= _SLOW_LOOKS:
            speed = f", to {now} of {most} MHz" if now and most else ""
            slowdown = Incident(clock.wall(), f"«is|was» slowed by {cause}{speed}", False)
            self.health = Health(self.health.incidents, slowdown)

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None where the call is not supported, or has timed out."""
        try:
            return function(*arguments)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                self._note("was lost", True)
            return None

    def _note(self, text: str, is_hardware: bool) -> None:
        others = [each for each in self.health.incidents if each.text != text]
        incidents = (*others, Incident(clock.wall(), text, is_hardware))[-_MAX_INCIDENTS:]
        self.health = Health(incidents, self.health.slowdown)
