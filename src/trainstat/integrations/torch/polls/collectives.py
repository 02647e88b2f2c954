"""Whether this rank waits for others. In a hang, the culprit is the rank that does not wait."""

import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.runtime import clock
from trainstat.store.store import RANK

_GLOO, _NCCL = "_dump_fr_trace", "_dump_nccl_trace"  # their flight recorders
_SIZES = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"  # the second came with gloo's
_SHARE = 0.002  # of the time that may go on reading a recorder's entries, which holds the GIL


def sequence() -> Iterator[tuple[str, Changes]]:
    yield "default", {catalog.COLLECTIVE_SEQUENCE: _sequence_number()}


def _sequence_number() -> Any:
    group = distributed.group.WORLD if distributed.is_available() else None
    return None if group is None else group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def turn_recorder_on() -> None:
    """As PyTorch does by itself from 2.11. Later versions warn of the older name."""
    if distributed.is_nccl_available() and not any(name in os.environ for name in _SIZES):
        os.environ[_size_variable()] = "2000"


class Pending:
    """Counts from the flight recorders. `is_waiting` adds gloo's sends and receives."""

    def __init__(self, is_waiting: Callable[[], bool], warn: Callable[[str], None]) -> None:
        self._is_waiting, self._warn = is_waiting, warn
        self._status: list[tuple[int, int]] = []
        self._since, self._patience = 0.0, 1.0
        self._exact: int | None = None

    def read(self) -> Iterator[tuple[str, Changes]]:
        count = None
        if distributed.is_available() and distributed.is_initialized():
            nccl = self._of_nccl()
            count = None if nccl is None else nccl + self._of_gloo()
        yield RANK, {catalog.PENDING_COLLECTIVES: count or int(self._is_waiting()) or count}

    def _of_nccl(self) -> int | None:
        """Its entries are never read: that would query CUDA events from this thread."""
        uses_nccl = "nccl" in distributed.get_backend_config() and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if (status := _status(_NCCL)) or not uses_nccl:
            return _count(status)
        if _sequence_number():
            self._warn(
                "pending collectives are not measured, since NCCL's flight recorder is off or too "
                f"old. Set {_size_variable()}=2000"
            )
        return None

    def _of_gloo(self) -> int:
        status, now = _status(_GLOO), clock.monotonic()
        if status != self._status:
            self._status, self._since, self._exact = status, now, None
        count = _count(status)
        # Gloo completes collectives in any order, and the numbers skip sends and receives, so the
        # difference can be too high. If it stands still, the entries settle the matter.
        if count and self._exact is None and now - self._since >= self._patience:
            entries = _dump(_GLOO, entries=True).get("entries", ())
            self._exact = sum(not entry["retired"] for entry in entries) if entries else count
            self._patience = max((clock.monotonic() - now) / _SHARE, 1.0)
        return count if self._exact is None else self._exact


def _count(status: list[tuple[int, int]]) -> int:
    """NCCL numbers sends and collectives apart, so the latest to complete can be the higher."""
    return sum(max(queued - max(done, 0), queued != done and queued > 0) for queued, done in status)


def _status(recorder: str) -> list[tuple[int, int]]:
    return [
        (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
        for group in _dump(recorder, entries=False).get("pg_status", {}).values()
    ]


def _dump(recorder: str, *, entries: bool) -> Any:
    dump = getattr(torch._C._distributed_c10d, recorder, None)
    return pickle.loads(dump(entries, False, True)) if dump else {}


def _size_variable() -> str:
    return _SIZES[hasattr(torch._C._distributed_c10d, _GLOO)]
