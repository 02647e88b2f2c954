"""Whether this rank waits for others. In a hang, the culprit is the rank that does not wait."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from trainstat import catalog
from trainstat.model.values import Changes
from trainstat.runtime import clock
from trainstat.store.store import RANK

_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")  # the flight recorders of gloo and of NCCL
_SHARE = 0.002  # of the time that may go on reading a recorder's entries, which holds the GIL


def sequence() -> Iterator[tuple[str, Changes]]:
    group = distributed.group.WORLD if distributed.is_available() else None
    number = None if group is None else group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    yield "default", {catalog.COLLECTIVE_SEQUENCE: number}


class Pending:
    """Counts from the flight recorder. `is_waiting` adds gloo's sends and receives."""

    def __init__(self, is_waiting: Callable[[], bool]) -> None:
        self._is_waiting = is_waiting
        self._status: list[tuple[int, int]] = []
        self._since, self._patience = 0.0, 1.0
        self._exact: int | None = None

    def read(self) -> Iterator[tuple[str, Changes]]:
        count = None
        if distributed.is_available() and (distributed.is_initialized() or self._is_waiting()):
            count = max(self._recorded() if distributed.is_initialized() else 0, self._is_waiting())
        yield RANK, {catalog.PENDING_COLLECTIVES: count}

    def _recorded(self) -> int:
        status = [
            (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
            for dump in _dumps(entries=False)
            for group in dump.get("pg_status", {}).values()
        ]
        now = clock.monotonic()
        if status != self._status:
            self._status, self._since, self._exact = status, now, None
        count = sum(max(enqueued - max(completed, 0), 0) for enqueued, completed in status)
        # Gloo completes collectives in any order, and the numbers skip sends and receives, so the
        # difference can be too high. If it stands still, the entries settle the matter.
        if count and self._exact is None and now - self._since >= self._patience:
            entries = [entry for dump in _dumps(entries=True) for entry in dump.get("entries", ())]
            self._exact = sum(not entry["retired"] for entry in entries) if entries else count
            self._patience = max((clock.monotonic() - now) / _SHARE, 1.0)
        return count if self._exact is None else self._exact


def _dumps(*, entries: bool) -> list[Any]:
    c10d = torch._C._distributed_c10d
    dumps = [getattr(c10d, name) for name in _DUMPS if hasattr(c10d, name)]
    return [pickle.loads(dump(entries, False, True)) for dump in dumps]
