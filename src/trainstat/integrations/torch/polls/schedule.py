"""What is read about once a second: in the background if that is safe, else between phases."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainstat.integrations.torch.patching.probes import learner
from trainstat.integrations.torch.polls import collectives
from trainstat.integrations.torch.polls.allocator import Allocator
from trainstat.integrations.torch.polls.compiler import Compiler
from trainstat.model.phases import BACKWARD
from trainstat.model.values import Changes
from trainstat.runtime import process
from trainstat.stats import MemoryPoolStats
from trainstat.store.store import Store
from trainstat.tracking import threads
from trainstat.tracking.log import Log

# Gives what to record under which name.
Source = Callable[[], Iterable[tuple[str, MemoryPoolStats | Changes]]]


class Polls:
    def __init__(self, store: Store, alive: Callable[[], bool], compiler: Compiler) -> None:
        self._store, self._log = store, store.part(Log)
        threads.local.thread.next_poll = 0.0
        threads.pollers.append(self._refresh)
        store.closers.append(lambda: threads.pollers.remove(self._refresh))
        pending = collectives.Pending(self._is_waiting, store.faults.warn)
        self.in_background: list[Callable[[], object]] = [
            _Poll(store, alive, "torch.compile", compiler.read),
            _Poll(store, alive, "the sequence of collectives", collectives.sequence),
            _Poll(store, alive, "pending collectives", pending.read),
        ]
        # `memory_stats` holds the GIL while it waits for the allocator's mutex, and a custom
        # allocator takes the GIL under that mutex. From another thread, that can deadlock.
        self.on_training_thread: list[Callable[[], object]] = [
            _Poll(store, alive, "the CUDA allocator", Allocator(store.faults).read)
        ]
        store.watchers.add(self._in_background, "torch")
        store.refreshers.append(lambda final: self._refresh())

    def _is_waiting(self) -> bool:
        trainer = learner() or self._log.trainer()
        return any(each.waits for each in ([trainer] if trainer else [*threads.living.values()]))

    def _refresh(self) -> None:
        thread, trainer = threads.local.thread, learner() or self._log.trainer()
        is_main = threading.current_thread() is threading.main_thread()
        # During a backward pass, autograd's threads allocate.
        if not (thread is trainer if trainer else is_main) or thread.inside == BACKWARD:
            return
        for poll in self.on_training_thread:
            try:
                poll()
            except Exception as error:  # noqa: BLE001 (after a CUDA error, every call raises)
                process.raise_if_from_signal_handler(error)
                self._store.faults.report("integration", f"cannot read the GPU: {error!r}", "gpu")

    def _in_background(self) -> None:
        for poll in self.in_background:
            poll()


class _Poll:
    """Reads one source. While that fails its gauges are absent, and it is tried again."""

    def __init__(self, store: Store, alive: Callable[[], bool], subject: str, read: Source) -> None:
        self._store, self._alive, self._subject, self._read = store, alive, subject, read
        self._keys: dict[str, set[Any]] = {}
        self._pools: set[str] = set()

    def __call__(self) -> None:
        store = self._store
        try:
            readings = list(self._read())
        except Exception as error:  # noqa: BLE001 (another version of torch)
            process.raise_if_from_signal_handler(error)
            message = f"cannot measure {self._subject} in torch {torch.__version__}: {error!r}"
            if self._alive():
                store.faults.report("integration", message, key=self._subject)
            readings = [(name, dict.fromkeys(keys)) for name, keys in self._keys.items()]
            for name in self._pools if self._alive() else ():
                store.drop_gauges(MemoryPoolStats, name)
        for name, reading in readings if self._alive() else ():
            if isinstance(reading, MemoryPoolStats):
                self._pools.add(name)
                store.record(reading, name)
            else:
                self._keys.setdefault(name, set()).update(reading)
                store.update(name, reading)
