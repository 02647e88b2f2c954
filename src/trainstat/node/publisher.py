"""A rank's side of the node directory: claim a run and rank, and write snapshots under it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from trainstat.model.ending import Ending
from trainstat.model.identity import Identity
from trainstat.model.snapshot import Snapshot
from trainstat.node import directory, signature
from trainstat.node.locks import Lock
from trainstat.node.notes import Note
from trainstat.node.slots import Slot, claim, claim_tentatively
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import account, threads
from trainstat.runtime.config import Endpoint
from trainstat.store.worker import Worker

_SERVER_START_SECONDS = 2.0
_GREETING_SECONDS = 0.5  # for a server that already runs


class Publisher(Worker):
    interval, gives_way = 1.0, True

    def __init__(self, reporter: Reporter, endpoint: Endpoint) -> None:
        super().__init__("publish", reporter.faults)
        self._reporter, self._endpoint = reporter, endpoint
        self.listener: Callable[[Snapshot], None] | None = None  # gets each snapshot too
        self._directory = directory.path_of(endpoint)
        self._idle = Lock(self._directory / f"idle-{os.urandom(8).hex()}.lock")
        self._slot: Slot | None = None
        self._tentative: Slot | None = None
        self._wanted: Identity | None = None
        self._process = reporter.subject.process
        self._abrupt: Ending | None = None
        # The server can learn our exit status only if it watches us before we end. It deletes
        # this file of ours when it does.
        self._greeting = self._idle.path.with_suffix(".new")
        self._greeted, self._is_new = self._process is None, False
        self._patience = time.monotonic() + _SERVER_START_SECONDS
        reporter.claim = self._first_claim
        if self._process:
            account.listeners.append(self.request)
        with suppress(OSError):  # the first job reports it
            directory.prepare(self._directory)
            self._idle.hold()  # before a server starts, or it would find no reason to stay

    def job(self) -> bool:
        self._write_note()  # first, since a snapshot waits for the watchers
        snapshot = self._reporter.snapshot()
        try:
            directory.prepare(self._directory)
            if snapshot is None or self._reporter.is_withdrawn:
                held = self._idle.hold()
                self._give_up()
                return held
            self._publish(snapshot)
            self._idle.release(delete=True)
            self._greet()
        except OSError as error:
            message = (
                f"cannot publish to {self._directory}: {error}. Until that is mended, /metrics "
                "may show old values, or one rank alone; TRAINSTAT_DIR chooses another place"
            )
            self.faults.report("publish", message, key="publish")
            return False
        finally:
            if snapshot and self.listener:
                self.listener(snapshot)
        return True

    def wait_until_watched(self, deadline: float) -> None:
        """In a rank's first moments, give the server time to notice it."""
        while self._is_new and time.monotonic() < deadline:
            threads.sleep(0.02)
            self.request().wait(deadline)

    def wait_for_port(self, successor: Endpoint, deadline: float) -> None:
        """After withdrawing: let our server leave, if the successor wants another on its port."""
        ours = self._endpoint
        same = signature.of(successor) == signature.of(ours) and successor.token == ours.token
        if successor.port == ours.port and not (same and successor.directory == ours.directory):
            while signature.read(self._directory) and time.monotonic() < deadline:
                threads.sleep(0.02)

    def exit_now(self, outcome: Ending) -> None:
        """The process is about to call `os._exit`. This runs on its thread."""
        self._abrupt = outcome
        self._write_note()

    def finish(self) -> None:
        with suppress(ValueError):
            account.listeners.remove(self.request)
        with suppress(OSError):
            ended = self._reporter.ending
            if ended and ended.reason == "unknown" and self._reporter.subject.process:
                while self._is_new and self._is_unnoticed():
                    threads.sleep(0.02)
            self._greeting.unlink(missing_ok=True)
        self._is_new = False
        for slot in filter(None, (self._slot, self._tentative)):
            slot.lock.release()
        with suppress(OSError):
            self._idle.release(delete=True)

    def _publish(self, snapshot: Snapshot) -> None:
        shown = snapshot.identity
        if snapshot.tentative_since is not None:
            if not (self._tentative and self._tentative.hold()):
                self._tentative = claim_tentatively(self._directory, shown, self._note())
            slot = self._tentative
        else:
            if not (self._slot and self._slot.hold()):
                self._slot = self._claim(self._wanted or shown)
                self._reporter.identity = self._slot.shown_as
                snapshot = self._reporter.snapshot() or snapshot
                shown = snapshot.identity
            slot = self._slot
        slot.write(self._note())
        alias = None if shown == slot.identity else shown
        named = replace(snapshot, identity=slot.identity, shown_as=alias)
        directory.write(self._directory, named, self._endpoint.linger)
        if self._tentative and slot is not self._tentative:
            self._tentative.delete()
            self._tentative = None

    def _give_up(self) -> None:
        slots = [self._tentative, self._slot if self._reporter.is_withdrawn else None]
        self._tentative = None
        for slot in filter(None, slots):
            slot.delete()

    def _greet(self) -> None:
        if not self._greeted:
            self._greeting.touch(0o600)
            self._greeted = self._is_new = True
            self._patience = max(self._patience, time.monotonic() + _GREETING_SECONDS)
        elif self._is_new and not self._is_unnoticed():
            self._is_new = False
            self._greeting.unlink(missing_ok=True)

    def _is_unnoticed(self) -> bool:
        return time.monotonic() < self._patience and self._greeting.exists()

    def _note(self) -> Note:
        subject = self._reporter.subject
        so_far = account.so_far() if self._process else None
        said = self._reporter.ending or self._abrupt or so_far
        return Note(self._process, subject.launch, said, closed=subject.process is None)

    def _write_note(self) -> None:
        for slot in filter(None, (self._slot, self._tentative)):
            slot.write(self._note())

    def _first_claim(self, wanted: Identity) -> Identity:
        self._wanted = wanted
        try:
            directory.prepare(self._directory)
            self._slot = self._claim(wanted)
        except OSError:
            return wanted  # OTLP goes ahead, and each job tries again
        return self._slot.shown_as

    def _claim(self, wanted: Identity) -> Slot:
        slot = claim(self._directory, wanted, self._note())
        if slot.shown_as != wanted:
            self.faults.warn(
                f"another live process is run {wanted.run!r}, rank {wanted.rank}, so this one is "
                f"run {slot.shown_as.run!r}. Give each job its own name with run= or TRAINSTAT_RUN"
            )
        return slot
