"""Follows the device from a thread of its own, by asking whether a call's output is ready.

Waiting for that output would be more exact. But a thread that waits inside JAX while Python exits
can abort the process.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from trainstat import catalog
from trainstat.fold.events import Reached
from trainstat.runtime import clock, threads
from trainstat.store.store import Store
from trainstat.tracking.log import Log
from trainstat.tracking.threads import POLL_SECONDS

# Between two looks: this share of the time for which nothing has finished, within these bounds.
_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.02, 0.005, 0.1

# When the host made a call, an output, and what to do with it. With no use, it is held weakly.
Call = tuple[float, Any, Callable[[Any], None] | None]

# Is told whether no call has finished lately.
on_idle: Callable[[bool], None] = lambda is_idle: None  # noqa: E731


class Follower:
    def __init__(self, store: Store, thread: int) -> None:
        self.calls: deque[Call] = deque()  # that the device may not have finished
        self.devices: tuple[Any, ...] = ()  # whose memory is read
        self.is_on = True
        self._store, self._log, self._thread = store, store.part(Log), thread
        self._marks: list[tuple[float, float]] = []
        self._unread: list[tuple[Callable[[Any], None], Any]] = []  # cheaper many at a time
        self._finished = self._looked = clock.monotonic()
        self._reading = threads.RLock()

    def run(self) -> None:
        try:
            with jax.transfer_guard("allow"):  # on this thread alone
                self._follow()
        finally:
            on_idle(False)

    def _follow(self) -> None:
        due = 0.0
        while self.is_on:
            with self._reading:
                now = self._look()
            if now >= due and self.is_on:
                due = now + POLL_SECONDS
                self.report()
                on_idle(now - self._finished > POLL_SECONDS)
            pause = _SHARE * (now - self._finished)
            threads.sleep(min(max(pause, _LEAST_SECONDS), _MOST_SECONDS))

    def report(self) -> None:
        """Record how far the device has come, what it has computed, and its memory."""
        with self._reading, jax.transfer_guard("allow"):
            now, calls = self._look(), self.calls
            marks, unread, self._marks, self._unread = tuple(self._marks), self._unread, [], []
            for use, output in unread:
                with suppress(RuntimeError, ValueError):  # it was donated, or has failed
                    use(output)
            self._log.add(
                Reached(now, self._thread, marks, calls[0][0] if calls else now, not calls)
            )
        for device in self.devices:
            if stats := device.memory_stats():
                memory = {
                    catalog.POOL_MEMORY: stats.get("pool_bytes", stats.get("bytes_in_use")),
                    catalog.POOL_PEAK_MEMORY: stats.get("peak_bytes_in_use"),
                }
                self._store.update(str(device).partition("(")[0], memory)

    def _look(self) -> float:
        now, calls = clock.monotonic(), self.calls
        while calls:
            made, held, use = calls[0]
            output = held if use else held()
            try:
                if output is not None and not output.is_deleted() and not output.is_ready():
                    break
            except RuntimeError:  # it has just been donated, or has failed. A later one will tell.
                pass
            calls.popleft()
            self._finished = (max(self._looked, made) + max(now, made)) / 2
            self._marks.append((made, self._finished))
            if use:
                self._unread.append((use, output))
        self._looked = now
        return now


def on_host(array: Any) -> Any:
    """This process's part of an array."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array, dtype=float)
    return np.concatenate([np.asarray(s.data, dtype=float) for s in array.addressable_shards])
