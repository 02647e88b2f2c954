"""What the device really did, as totals since the start. Seconds are `busy + waiting + idle`.

busy: a kernel runs on some stream. waiting: none runs, but work is queued behind a collective.
idle: nothing is queued. idle_loading: the part of that in which a DataLoader was asked for a batch.
"""

import atexit
import functools
import json
import math
import os
import time

from torch.utils.data import dataloader

from . import rules, timeline
from .timeline import libc

_FOLDER = os.environ.get("SIMULATOR_TRUTH")
_totals = dict.fromkeys(("seconds", "busy", "waiting", "idle", "idle_loading"), 0.0)
_operations, _loads = [], []
_began = time.monotonic()


def read():
    with timeline.lock:
        now, since = timeline.advance(), _began + _totals["seconds"]
        covered = functools.partial(_covered, since, now)
        queued = [(each.launched, each.end) for each in _operations]
        busy = covered((x.start, x.end) for x in _operations if x.seconds and not x.meeting)
        active = covered(queued)
        _totals["seconds"] += now - since
        _totals["busy"] += busy
        _totals["waiting"] += active - busy
        _totals["idle"] += now - since - active
        _totals["idle_loading"] += covered([*queued, *map(tuple, _loads)]) - active
        _operations[:] = [each for each in _operations if each.end > now]
        _loads[:] = [load for load in _loads if load[1] > now]
        if rules.in_child[0]:
            rules.violations["a call in a forked child"] = 1
            rules.stacks["a call in a forked child"] = rules.in_child[:].decode().rstrip()
        return _totals | {
            "monotonic": now,
            "synchronisations": rules.synchronisations.total(),
            "synchronised_at": dict(rules.synchronisations),
            "violations": dict(rules.violations),
            "stacks": dict(rules.stacks),
        }


def _covered(since, until, spans):
    total = 0.0
    for start, end in sorted(spans):
        start, end = max(start, since), min(end, until)
        if end > start:
            total, since = total + end - start, end
    return total


def _write():
    """Through libc, since Python's files release the GIL."""
    path = os.fsencode(f"{_FOLDER}/{os.environ.get('RANK', 0)}.json")
    with timeline.lock:
        text, file = json.dumps(read()).encode(), libc.creat(path + b".new", 0o644)
        libc.write(file, text, len(text))
        libc.close(file)
        libc.rename(path + b".new", path)


def _chore(now):
    if now >= _began + _totals["seconds"] + 1:
        _write() if _FOLDER else read()


def _timed(next_data):
    @functools.wraps(next_data)
    def timed(self):
        _loads.append(load := [time.monotonic(), math.inf])
        try:
            return next_data(self)
        finally:
            load[1] = time.monotonic()

    return timed


def install():
    timeline.observers.append(_operations.append)
    timeline.chores.append(_chore)
    for kind in (
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    ):
        kind._next_data = _timed(kind._next_data)
    if _FOLDER:
        os.makedirs(_FOLDER, exist_ok=True)
        pid = os.getpid()
        atexit.register(lambda: os.getpid() == pid and _write())
