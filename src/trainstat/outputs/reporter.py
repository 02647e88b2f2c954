"""Turns a store into snapshots of a rank."""

from collections.abc import Callable

from msgspec import Struct

from trainstat import catalog
from trainstat.model.ending import Ending
from trainstat.model.identity import Identity
from trainstat.model.phases import COMMUNICATION, STARTUP
from trainstat.model.snapshot import Point, Snapshot
from trainstat.model.values import Histogram, Labelled, metric_of
from trainstat.outputs.subjects import Subject, ThisProcess
from trainstat.runtime import clock, config, launcher, threads
from trainstat.store.faults import Faults
from trainstat.store.store import RANK, Store
from trainstat.version import __version__

_STARTING = (STARTUP, COMMUNICATION)


class _Reading(Struct, frozen=True):
    time: float
    values: dict[str, dict[str, float | Histogram]]
    errors: dict[str, int]
    samples: tuple[Point, ...]
    ending: Ending | None

    def has_data(self, *, in_worker: bool) -> bool:
        # A logged value, or a phase beyond start-up and joining a group, which gives the rank.
        for sample in self.samples:
            if "key" in sample.labels or sample.labels.get("phase", STARTUP) not in _STARTING:
                return True
        if in_worker:
            # A spawned worker runs the script's top-level start() and watch() again, on a pool
            # that it never uses. It is a rank only if it measures something, and Python's collector
            # runs whatever the process does.
            names = (name for name in self.values.values() if catalog.GC_PAUSE.name not in name)
            values = (value for name in names for value in name.values())
            return any(v.counts[-1] if isinstance(v, Histogram) else v for v in values)
        return bool(self.values or self.errors["watch"] or self.errors["parse"])

    def last_step(self) -> float | None:
        times = (values.get(catalog.LAST_STEP.name) for values in self.values.values())
        return max((time for time in times if isinstance(time, float)), default=None)


class Reporter:
    def __init__(
        self, store: Store, run: str | None, rank: str | None, subject: Subject | None = None
    ) -> None:
        self.identity: Identity | None = None
        # Given the launcher's identity, returns the one to publish under.
        self.claim: Callable[[Identity], Identity] = lambda wanted: wanted
        self.store, self._run, self._rank = store, run, rank
        self.subject = subject or ThisProcess(store)
        self.is_withdrawn = False
        self.is_over = False  # a snapshot that was taken before this is older than the last
        self._began = clock.wall()
        self._thresholds = config.thresholds()
        self._final: _Reading | None = None
        self._resolving = threads.Lock()

    @property
    def faults(self) -> Faults:
        return self.store.faults

    @property
    def ending(self) -> Ending | None:
        return self._final.ending if self._final else None

    def snapshot(self) -> Snapshot | None:
        """The rank as it is now, or None until it has something to report."""
        reading = self._final
        if reading is None:
            if self.is_withdrawn:
                return None
            self.store.watchers.poll()
            live = self._read(None)
            reading = self._final or live  # `end` may have come, and the store been cleared
        with self._resolving:
            if (identity := self._identify(reading)) is None:
                return None
            snapshot = Snapshot(
                identity,
                __version__,
                reading.ending.state if reading.ending else "running",
                reading.time,
                reading.values,
                reading.errors,
                reading.samples,
                reading.ending,
                tentative_since=None if self.identity else self._began,
                thresholds=self._thresholds,
            )
            return self.subject.describe(snapshot, reading.last_step())

    def end(self, ending: Ending) -> None:
        """Fix the last values. Later snapshots show them, whatever happens to the store."""
        self.is_over = True
        self._final = self._read(ending)

    def withdraw(self, *, renamed: bool) -> None:
        """Leave the store's totals to a successor.

        Pushed series cannot be deleted. If the successor will not continue them, they must at
        least stop saying that the rank runs.
        """
        self.is_over = True
        if renamed and self.identity:
            now = clock.wall()
            self._final = _Reading(now, {}, {}, (), Ending("finished", "completed", "", now))
        self.is_withdrawn = True

    def _identify(self, reading: _Reading) -> Identity | None:
        """The identity to report under. Until it is claimed, it is tentative and may change."""
        if self.identity is None:
            has_data = reading.has_data(in_worker=self.subject.in_worker())
            is_rank = has_data or self.subject.is_rank(reading.ending)
            if is_rank and (self._rank or reading.last_step() or launcher.is_settled()):
                self.identity = self.claim(launcher.resolve(self._run, self._rank))
            elif is_rank or self.subject.may_be_rank(reading.ending):
                return launcher.resolve(self._run, self._rank)
        return self.identity

    def _read(self, ending: Ending | None) -> _Reading:
        names: dict[str, dict[str, float | Histogram]] = {}
        samples, time = [], clock.wall()  # first: a job that holds the GIL can stop us anywhere
        for name, values in self.store.read().items():
            if ending and catalog.ACTIVE in values:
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
                    samples.append(Point(metric.name, labels, value))
        return _Reading(time, names, self.faults.totals(), tuple(samples), ending)
