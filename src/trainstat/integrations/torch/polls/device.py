"""A step's phases on the GPU, where the host runs ahead and its clock says little."""

from itertools import pairwise
from typing import Any

import torch

from trainstat import catalog
from trainstat.fold.events import DeviceFinished, DeviceStep
from trainstat.integrations.torch.patching.probes import monitors, record
from trainstat.model.values import Labelled
from trainstat.runtime import clock, process
from trainstat.store.store import RANK, Store
from trainstat.tracking import cuda_events
from trainstat.tracking.threads import Thread

SAMPLE_SECONDS = 1.0  # the least time from one sampled step to the next
_MAX_EVENTS = 4096


class DeviceTimer:
    """Records an event at each change of phase in a sampled step, and reads them once it is done.

    A sample runs from one update of the weights to the next, so it covers a whole accumulation.
    """

    def __init__(self) -> None:
        self._device: Any = None
        self._stream: Any = None
        self._thread: Thread | None = None
        self._marks: list[tuple[Any, float, str]] = []  # an event, and the phase that begins there
        self._step = self._first = 0
        self._next_sample = 0.0

    def name(self, store: Store, device: Any) -> None:
        """Report the device's UUID as NVIDIA's tools write it. Older torch has none."""
        if uuid := str(getattr(torch.cuda.get_device_properties(device), "uuid", "")):
            uuid = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
            store.update(RANK, {Labelled(catalog.DEVICE_INFO, (str(device), uuid)): 1})

    def new_step(self, thread: Thread) -> None:
        thread.is_between_steps, now = False, clock.monotonic()
        if thread.device is None or thread.device.type != "cuda":
            return
        self._step += 1
        if self._thread and self._thread.sample:
            self.mark(now, "")
            self._thread.sample = None
            record(DeviceStep(now, thread.serial, self._first + 1))
        if now >= self._next_sample and not cuda_events.capturing() and self.collect():
            self._next_sample, self._first = now + SAMPLE_SECONDS, self._step
            self._device, self._stream = thread.device, torch.cuda.current_stream(thread.device)
            self._thread, thread.sample = thread, self
            record(DeviceStep(now, thread.serial, self._first))

    def mark(self, now: float, phase: str) -> None:
        """Runs within the program's own `phase` too, so it must not raise."""
        try:
            if cuda_events.capturing() or len(self._marks) >= _MAX_EVENTS:
                return self._drop()
            self._marks.append((cuda_events.record(self._device, self._stream), now, phase))
        except Exception as error:  # noqa: BLE001 (after a CUDA error, every call raises)
            process.raise_if_from_signal_handler(error)
            self._drop()
            for monitor in monitors:
                monitor.store.faults.report("integration", f"cannot time the GPU: {error!r}", "gpu")

    def collect(self) -> bool:
        """Record the latest sample if the device has finished it. False while it has not."""
        if not (self._marks and self._thread):
            return True
        if self._thread.sample or cuda_events.capturing() or not self._marks[-1][0].query():
            return False
        spans = tuple(
            (time, phase, start.elapsed_time(end) / 1000)
            for (start, time, phase), (end, _, _) in pairwise(self._marks)
        )
        self._drop()
        record(DeviceFinished(clock.monotonic(), self._thread.serial, self._first + 1, spans))
        return True

    def reset(self) -> None:
        self._drop()
        self._next_sample = 0.0

    def _drop(self) -> None:
        cuda_events.give_back(self._device, [event for event, _, _ in self._marks])
        self._marks = []
        if self._thread:
            self._thread.sample = None


timer = DeviceTimer()
