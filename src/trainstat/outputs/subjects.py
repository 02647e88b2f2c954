"""Whom a reporter speaks for: this process, or one whose printed records it reads."""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from trainstat import catalog
from trainstat.catalog import Metric
from trainstat.model.ending import Ending
from trainstat.model.identity import Identity, Launch, Process
from trainstat.model.snapshot import Point, Snapshot
from trainstat.outputs.activity import Activities
from trainstat.runtime import account, clock, family, launcher, process, procfs, roster
from trainstat.runtime.usage import Usage
from trainstat.store.store import Store

# For so long, a process without data is not shown. A parent often spawns its ranks by then.
GRACE_SECONDS = 3.0


class Subject:
    """A rank of which nothing is known but its records."""

    process: Process | None = None  # the one whose exit status will be the rank's
    launch: Launch | None = None

    def in_worker(self) -> bool:
        return False

    def is_rank(self, ended: Ending | None) -> bool:
        """Whether it is a rank for certain, although it has no data."""
        return False

    def may_be_rank(self, ended: Ending | None) -> bool:
        """Whether to show it without data, until another claims its run and rank."""
        return False

    def describe(self, snapshot: Snapshot, last_step: float | None) -> Snapshot:
        """Add what the store does not hold."""
        return snapshot

    def refresh(self) -> None:
        """Have the next snapshot measure anew what is usually cached."""

    def leave(self) -> None:
        """It is no rank after all, or not under this name."""


class Printed(Subject):
    """A rank that `run` or `serve --follow` makes from text. Only `run` has a roster."""

    def __init__(self, ranks: roster.Roster | None, *, prefixed: bool) -> None:
        self._roster, self._prefixed = ranks, prefixed
        self.launch = Launch(ranks.path, printed=True) if ranks else None

    def is_rank(self, ended: Ending | None) -> bool:
        return ended is not None and ended.state == "died"

    def describe(self, snapshot: Snapshot, last_step: float | None) -> Snapshot:
        rank = snapshot.identity.rank
        if self._roster and (own := self._roster.printer(rank, prefixed=self._prefixed)):
            joined = Launch(self._roster.path, printed=True, joined=True)
            return replace(snapshot, identity=own, launch=joined)
        return roster.leave_last(replace(snapshot, launch=self.launch))


class ThisProcess(Subject):
    """Enough for a `Collector`, which runs on the application's threads."""

    def __init__(self, store: Store) -> None:
        self._in_worker = process.is_worker()  # a fork server is one only while it imports
        self._born = clock.wall() - (clock.monotonic() - store.born)
        self._usage = Usage()
        self._fresh = False
        self._last: dict[Metric, float] | None = None  # read once at the end, for all outputs

    def in_worker(self) -> bool:
        return self._in_worker or process.is_worker()

    def describe(self, snapshot: Snapshot, last_step: float | None) -> Snapshot:
        fresh, self._fresh = self._fresh, False
        if snapshot.ending and self._last is None:
            self._last = self._usage.read(fresh=True)
        values = {catalog.RANK_START: self._born, **(self._last or self._usage.read(fresh=fresh))}
        samples = (Point(metric.name, {}, float(value)) for metric, value in values.items())
        return replace(snapshot, samples=(*snapshot.samples, *samples))

    def refresh(self) -> None:
        self._fresh = True


class StartedProcess(ThisProcess):
    """This process, after `start`."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        with suppress(OSError):
            self.process = procfs.identify(os.getpid())
        if path := roster.inherited():
            self.launch = Launch(path)
        self._activities = Activities(store)
        self._started = time.monotonic()
        self._only_imported = process.is_importing_script()
        self._shown_as: Identity | None = None

    def is_rank(self, ended: Ending | None) -> bool:
        return launcher.in_process_group()

    def may_be_rank(self, ended: Ending | None) -> bool:
        if self._only_imported:
            return False
        if ended:
            due = self._shown_as is not None or ended.reason != "completed"
        else:
            due = time.monotonic() - self._started > GRACE_SECONDS
        if not self._usage.has_started_ranks:
            self._usage.look(fresh=ended is not None or (due and self._shown_as is None))
        # Under Lightning's launcher, the parent of the other ranks is one itself.
        if self._usage.has_started_ranks and launcher.local_rank() is None:
            self.leave()
            return False
        return due

    def describe(self, snapshot: Snapshot, last_step: float | None) -> Snapshot:
        family.mark_as_rank()
        if last_step:
            account.stepped(last_step)
        self._show_as(snapshot.identity)
        has_data = snapshot.values or snapshot.samples  # a rank that was renamed leaves none
        activity = self._activities.read(ended=snapshot.ending is not None)
        self._usage.is_idle = activity.stack is not None and activity.phase == "other"
        waited = self._activities.core_wait(ended=snapshot.ending is not None)
        if has_data and waited is not None:
            point = Point(catalog.CORE_WAIT.name, {}, waited)
            snapshot = replace(snapshot, samples=(*snapshot.samples, point))
        snapshot = replace(
            super().describe(snapshot, last_step),
            process=self.process,
            launch=self.launch,
            activity=activity,
            traceback=account.traceback_of(snapshot.ending or account.so_far()),
        )
        return roster.leave_last(snapshot) if has_data else snapshot

    def leave(self) -> None:
        self._show_as(None)

    def _show_as(self, identity: Identity | None) -> None:
        if self.launch and identity != self._shown_as:
            roster.sign(self.launch.id, identity)
        self._shown_as = identity
