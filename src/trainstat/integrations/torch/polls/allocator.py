"""The CUDA caching allocator, as one pool per device."""

from collections.abc import Iterator, Mapping

import torch

from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.stats import MemoryPoolStats
from trainstat.store.faults import Faults

_REQUESTS = "allocation.all.allocated"
_MISSES = "num_device_alloc"  # `segment.all.allocated` stands still under expandable_segments
_RETURNED = "allocation.all.freed"
_RESERVED = "reserved_bytes.all.current"
_PEAK = "allocated_bytes.all.peak"
_RETRIES = "num_alloc_retries"
_OOMS = "num_ooms"

_COUNTERS = (_REQUESTS, _MISSES, _RETURNED, _RETRIES, _OOMS)
_READS_PER_LOOK = 10
_POOL = {_REQUESTS, _MISSES, _RETURNED}


class Allocator:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._previous: dict[str, Mapping[str, int]] = {}
        self._hits: dict[str, int] = {}
        self._reads = 0

    def read(self) -> Iterator[tuple[str, MemoryPoolStats | Changes]]:
        # Only the native backend counts requests. Its counters are in host memory, so reading
        # them neither creates a context nor waits for the device.
        cuda = torch.cuda
        if cuda.is_initialized() and cuda.get_allocator_backend() == "native":  # type: ignore[no-untyped-call]
            # Each device costs the training thread time, and most ranks use only one.
            look_around = not self._previous or not self._reads % _READS_PER_LOOK
            self._reads += 1
            for index in range(cuda.device_count()):
                if look_around or f"cuda:{index}" in self._previous:
                    yield from self._device(f"cuda:{index}", cuda.memory_stats(index))

    def _device(
        self, name: str, now: Mapping[str, int]
    ) -> Iterator[tuple[str, MemoryPoolStats | Changes]]:
        if name not in self._previous:
            if not any(now.get(key) for key in _COUNTERS):
                return  # not in use
            if missing := [key for key in (*_COUNTERS, _RESERVED, _PEAK) if key not in now]:
                message = f"torch.cuda.memory_stats() lacks {missing}, so some metrics are absent"
                self._faults.report("integration", message)
        previous = self._previous.get(name, {})
        if any(now.get(key, 0) < previous.get(key, 0) for key in _COUNTERS):
            previous, self._hits[name] = {}, 0  # the user reset the counters
        self._previous[name] = now

        def increase(key: str) -> int | None:
            return now[key] - previous.get(key, 0) if key in now else None

        others = {
            catalog.POOL_RETRIES: increase(_RETRIES),
            catalog.POOL_OOMS: increase(_OOMS),
            catalog.POOL_PEAK_MEMORY: now.get(_PEAK),
        }
        if now.keys() >= _POOL:
            # One request can map several ranges, and falling hits would look like a reset.
            self._hits[name] = max(self._hits.get(name, 0), now[_REQUESTS] - now[_MISSES])
            pool = MemoryPoolStats(
                pool_hits=self._hits[name],
                pool_misses=now[_MISSES],
                buffers_returned=now[_RETURNED],
                total_pooled_memory=now.get(_RESERVED, 0),
            )
            yield name, pool
        else:
            others[catalog.POOL_MEMORY] = now.get(_RESERVED)
        yield name, others
