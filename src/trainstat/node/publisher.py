"""A rank's side of the node directory: claim a run and rank, and write snapshots under it."""

import itertools
import os
from contextlib import suppress

from msgspec.structs import replace

from trainstat.model.identity import Identity
from trainstat.node import directory
from trainstat.node.locks import Lock
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import threads
from trainstat.runtime.config import Endpoint
from trainstat.store.worker import Worker


class Publisher(Worker):
    interval = 1.0

    def __init__(self, reporter: Reporter, endpoint: Endpoint) -> None:
        super().__init__("publish", reporter.faults)
        self._reporter, self._linger = reporter, endpoint.linger
        self._directory = directory.path_of(endpoint)
        self._idle = Lock(self._directory / f"idle-{os.urandom(8).hex()}.lock")
        self._lock: Lock | None = None
        self._wanted: Identity | None = None
        reporter.claim = self._first_claim
        with suppress(OSError):  # the first job reports it
            directory.prepare(self._directory)
            self._idle.hold()  # before a server starts, or it would find no reason to stay

    def job(self) -> bool:
        snapshot = self._reporter.snapshot()
        try:
            directory.prepare(self._directory)
            if snapshot is None:
                return self._idle.hold()
            if not (self._lock and self._lock.hold()):
                self._reporter.identity = self._claim(self._wanted or snapshot.identity)
                snapshot = replace(snapshot, identity=self._reporter.identity)
            directory.write(self._directory, snapshot, self._linger)
            self._idle.release(delete=True)
        except OSError as error:
            message = (
                f"cannot publish to {self._directory}: {error}. Until that is mended, /metrics "
                "may show old values, or one rank alone; TRAINSTAT_DIR chooses another place"
            )
            self.faults.report("publish", message, key="publish")
            return False
        return True

    def finish(self) -> None:
        if self._lock:
            self._lock.release()
        with suppress(OSError):
            self._idle.release(delete=True)

    def _first_claim(self, wanted: Identity) -> Identity:
        self._wanted = wanted
        try:
            directory.prepare(self._directory)
            return self._claim(wanted)
        except OSError:
            return wanted  # OTLP goes ahead, and each job tries again

    def _claim(self, wanted: Identity) -> Identity:
        """Lock `wanted`, or if a live process has it, the first free one of `run~2`, `run~3`..."""
        for number in itertools.count(1):
            identity = wanted if number == 1 else replace(wanted, run=f"{wanted.run}~{number}")
            lock = Lock(self._directory / f"{directory.stem_of(identity)}.lock")
            # The server holds a dead rank's lock for an instant while it deletes the files.
            if lock.hold() or (number == 1 and _hold_soon(lock)):
                break
        self._lock = lock
        if number > 1:
            self.faults.warn(
                f"another live process is run {wanted.run!r}, rank {wanted.rank}, so this one is "
                f"run {identity.run!r}. Give each job its own name with run= or TRAINSTAT_RUN"
            )
        return identity


def _hold_soon(lock: Lock) -> bool:
    for _ in range(5):
        threads.sleep(0.02)
        if lock.hold():
            return True
    return False
