"""A store's log of events. Whoever reads it folds it, and so does a writer that finds it full."""

from collections.abc import Callable
from contextlib import suppress

from trainstat import catalog
from trainstat.adapters import Adapter
from trainstat.fold.events import Event, Priced, Read, Settled, ThreadEnded
from trainstat.fold.state import State
from trainstat.fold.totals import Ledger, Totals
from trainstat.model.snapshot import Device, Updates
from trainstat.model.values import Values
from trainstat.runtime import clock, config, process
from trainstat.store.channel import Channel
from trainstat.store.store import RANK, Store
from trainstat.tracking import threads
from trainstat.tracking.threads import MAX_EVENTS, Thread, local

_ADAPTER = Adapter(lambda events, totals: ({}, totals.fold(events)), MAX_EVENTS)
_STALE_SECONDS = 5.0  # since a device's latest report


class Log:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.channel = Channel(_ADAPTER, Totals(Ledger(State.at_birth(store.born))))
        self.add, self.channels = self.channel.add, (self.channel,)
        self.pipelined = False  # the rank has sent to or received from single ranks
        self.recompiles = 0  # of the function that was compiled most often
        self._progress: dict[catalog.Metric, tuple[float, float]] = {}  # monotonic and Unix time
        with suppress(ValueError):  # `start` reports it
            self.add(Priced(store.born, 0, *config.flops()))
        store.sources.append(self._read)
        store.refreshers.append(self._settle)

    def note(self, kind: Callable[..., Event], *fields: object) -> None:
        """Record an event of this thread that is no progress."""
        self.add(kind(clock.monotonic(), local.thread.serial, *fields))

    def progress(self, kind: Callable[..., Event], *fields: object) -> None:
        thread, now = local.thread, clock.monotonic()
        thread.record(kind(now, thread.serial, *fields), self.channels)
        if now >= thread.next_poll:
            thread.poll(now)

    def admits(self, name: str) -> bool:
        # A spawned worker runs the top level of its parent's script again.
        return not process.is_importing_script() and self._store.admit(name)

    def state(self) -> State:
        """As of the latest fold."""
        totals: Totals = self.channel.items[0].memo
        return totals.host.state

    def updates(self) -> Updates | None:
        totals: Totals = self.channel.items[0].memo
        return (totals.device.ledger if totals.device else totals.host).state.evenness.latest

    def device(self) -> Device | None:
        totals: Totals = self.channel.items[0].memo
        if totals.device is None:
            return None
        state, report = totals.device.ledger.state, totals.device.lag.report
        if clock.monotonic() - report.time >= _STALE_SECONDS:
            return Device()
        phase, finished = state.timeline.phase, state.timeline.trainer.finished
        return Device(phase, not report.is_idle, finished, state.learning.step or None)

    def trainer(self) -> Thread | None:
        return threads.living.get(self.state().timeline.trainer.thread)

    def _settle(self, final: bool) -> None:
        self.note(Settled, final)

    def _read(self) -> dict[str, Values]:
        self.add(Read(clock.monotonic(), 0))
        totals: Totals = self.channel.committed().memo
        state, names, faults = totals.host.state, totals.values(), self._store.faults
        for problem in self.channel.problems():
            faults.report("internal", f"dropped an event that cannot be counted: {problem}", "fold")
        for subject, message in state.books.warnings.items():
            faults.warn(message, key=("fold", subject))
        if state.is_watched:
            rank = names.setdefault(RANK, {})
            rank.update(self._last_progress(catalog.LAST_PROGRESS, state))
            if totals.device and self.device() != Device():
                on_device = totals.device.ledger.state
                rank.update(self._last_progress(catalog.DEVICE_PROGRESS, on_device))
        return names

    def _last_progress(self, metric: catalog.Metric, state: State) -> Values:
        """The time is converted once, so that it stands still in a hang."""
        time = state.timeline.trainer.last
        if metric not in self._progress or time != self._progress[metric][0]:
            self._progress[metric] = time, clock.wall() - (clock.monotonic() - time)
        return {metric: self._progress[metric][1]}


def _thread_ended(thread: Thread) -> None:
    for store in Store.all():
        if log := store.parts.get(Log):
            log.add(ThreadEnded(clock.monotonic(), thread.serial))


threads.on_end.append(_thread_ended)
