"""A step's phases on the GPU, where the host runs ahead and its clock says little."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from trainstat import catalog
from trainstat.model.values import Labelled
from trainstat.runtime import clock, process
from trainstat.store.store import RANK, Store
from trainstat.tracking import cuda_events
from trainstat.tracking.timeline import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER, Timeline

SAMPLE_SECONDS = 1.0  # the least time from one sampled step to the next
_MAX_EVENTS = 4096
_PHASES = (FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION)


class DeviceTimer:
    """Records an event at each change of phase in a sampled step, and reads them once it is done.

    A sample runs from one update of the weights to the next, so it covers a whole accumulation.
    """

    def __init__(
        self, store: Store, timeline: Timeline, on_forward: Callable[[float], None]
    ) -> None:
        self._store, self._timeline, self._on_forward = store, timeline, on_forward
        self._device: Any = None
        self._stream: Any = None
        self._marks: list[tuple[Any, str]] = []  # an event, and the phase that begins there
        self._steps = self._steps_before = 0
        self._next_sample = 0.0
        self._named: set[str] = set()

    def name(self, device: Any) -> None:
        """Report the device's UUID as NVIDIA's tools write it. Older torch has none."""
        if str(device) not in self._named:
            self._named.add(str(device))
            if uuid := str(getattr(torch.cuda.get_device_properties(device), "uuid", "")):
                uuid = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
                self._store.update(RANK, {Labelled(catalog.DEVICE_INFO, (str(device), uuid)): 1})

    def new_step(self, device: Any) -> None:
        if self._timeline.on_change:
            self._mark()
            self._timeline.on_change = None
            self._steps = max(self._timeline.steps - self._steps_before, 1)
        now = clock.monotonic()
        if now >= self._next_sample and not cuda_events.capturing() and self.collect():
            self._next_sample = now + SAMPLE_SECONDS
            self._device, self._stream = device, torch.cuda.current_stream(device)
            self._steps_before, self._timeline.on_change = self._timeline.steps, self._mark

    def _mark(self) -> None:
        """Runs within the program's own `phase` too, so it must not raise."""
        try:
            if cuda_events.capturing() or len(self._marks) >= _MAX_EVENTS:
                return self._drop()
            event = cuda_events.record(self._device, self._stream)
            self._marks.append((event, self._timeline.phase))
        except Exception as error:  # noqa: BLE001 (after a CUDA error, every call raises)
            process.raise_if_from_signal_handler(error)
            self._drop()
            self._store.faults.report("integration", f"cannot time the GPU: {error!r}", "gpu")

    def collect(self) -> bool:
        """Record the latest sample if the device has finished it. False while it has not."""
        if not self._marks:
            return True
        if self._timeline.on_change or cuda_events.capturing() or not self._marks[-1][0].query():
            return False
        seconds: dict[str, float] = {}
        for (start, phase), (end, _) in pairwise(self._marks):
            seconds[phase] = seconds.get(phase, 0.0) + start.elapsed_time(end) / 1000 / self._steps
        self._drop()
        changes = {Labelled(catalog.DEVICE_PHASE, (p,)): seconds.get(p) for p in _PHASES}
        self._store.update(RANK, changes)
        if FORWARD in seconds:
            self._on_forward(seconds[FORWARD])
        return True

    def _drop(self) -> None:
        cuda_events.give_back(self._device, [event for event, _ in self._marks])
        self._marks, self._timeline.on_change = [], None
