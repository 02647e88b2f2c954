"""Turns a store into snapshots of a rank."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from trainstat import catalog
from trainstat.model.identity import Identity
from trainstat.model.snapshot import Sample, Series, Snapshot, State
from trainstat.model.values import Histogram, Labelled, metric_of
from trainstat.runtime import clock, launcher, process, threads
from trainstat.store.faults import Faults
from trainstat.store.store import RANK, Store
from trainstat.version import __version__


class _Reading(Struct, frozen=True):
    state: State
    time: float
    values: dict[str, dict[str, float | Histogram]]
    errors: dict[str, int]
    samples: tuple[Sample, ...]

    def has_data(self, *, in_worker: bool) -> bool:
        if in_worker:
            # A spawned worker runs the script's top-level start() and watch() again, on a pool
            # that it never uses. It is a rank only if it measures something.
            values = (value for name in self.values.values() for value in name.values())
            return any(v.counts[-1] if isinstance(v, Histogram) else v for v in values)
        failing_source = self.errors["watch"] or self.errors["parse"]
        return bool(self.values or failing_source or self.state == "died")


class Reporter:
    def __init__(self, store: Store, run: str | None, rank: str | None) -> None:
        self.identity: Identity | None = None
        # Given the launcher's identity, returns the one to publish under.
        self.claim: Callable[[Identity], Identity] = lambda wanted: wanted
        self.store, self._run, self._rank = store, run, rank
        self._in_worker = process.is_worker()  # a fork server is one only while it imports
        self._final: _Reading | None = None
        self._resolving = threads.Lock()

    @property
    def faults(self) -> Faults:
        return self.store.faults

    def snapshot(self) -> Snapshot | None:
        """The rank as it is now, or None until it has something to report."""
        reading = self._final
        if reading is None:
            self.store.watchers.poll()
            live = self._read("running")
            reading = self._final or live  # `end` may have come, and the store been cleared
        with self._resolving:
            if self.identity is None:
                if not reading.has_data(in_worker=self._in_worker or process.is_worker()):
                    return None
                self.identity = self.claim(launcher.resolve(self._run, self._rank))
        return Snapshot(
            self.identity,
            __version__,
            reading.state,
            reading.time,
            reading.values,
            reading.errors,
            reading.samples,
        )

    def series(self) -> Iterable[Series]:
        snapshot = self.snapshot()
        return snapshot.series() if snapshot else ()

    def end(self, state: State) -> None:
        """Fix the last values. Later snapshots show them, whatever happens to the store."""
        self._final = self._read(state)

    def _read(self, state: State) -> _Reading:
        names: dict[str, dict[str, float | Histogram]] = {}
        samples = []
        for name, values in self.store.read().items():
            if state != "running" and catalog.ACTIVE in values:
                values[catalog.ACTIVE] = 0
            own = names.setdefault(name, {}) if name != RANK else {}
            for key, value in values.items():
                metric = metric_of(key)
                # Doubles, as Prometheus stores them: an integer over 2**63 fails a whole OTLP push.
                value = value if isinstance(value, Histogram) else float(value)
                if metric.labels == ("name",):
                    own[metric.name] = value
                elif not isinstance(value, Histogram):
                    others = iter(key.labels if isinstance(key, Labelled) else ())
                    labels = {n: name if n == "name" else next(others) for n in metric.labels}
                    samples.append(Sample(metric.name, labels, value))
        return _Reading(state, clock.wall(), names, self.faults.totals(), tuple(samples))
