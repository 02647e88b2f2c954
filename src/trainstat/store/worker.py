"""A background thread that others may wait for, but only until a deadline."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from time import monotonic

from trainstat.runtime import lulls, threads
from trainstat.store.faults import Faults


class Ticket:
    """The outcome of one requested run.

    Built on a bare lock and `SimpleQueue`, which unlike `Event` are safe in a signal handler.
    """

    def __init__(self, *, last: bool) -> None:
        self.last = last
        self.succeeded = False
        self.pending = threads.Lock()
        self.pending.acquire()

    def wait(self, deadline: float) -> bool:
        """Whether the run succeeded by `deadline`, a `time.monotonic` value."""
        timeout = min(max(deadline - monotonic(), 0), threading.TIMEOUT_MAX)
        return self.pending.acquire(timeout=timeout) and self.succeeded


class Worker:
    """Runs `job` on request and every `interval` seconds. Subclasses say what the job is."""

    interval: float | None = None
    gives_way = False  # a run that only the interval brings about waits for a lull

    def __init__(self, name: str, faults: Faults) -> None:
        self.faults = faults
        self._name = f"trainstat-{name}"
        self._requests: threads.SimpleQueue[Ticket] = threads.SimpleQueue()
        self._busy_since: float | None = None

    def job(self) -> bool:
        """Do the work once, and return whether it succeeded."""
        raise NotImplementedError

    def finish(self) -> None:
        """Release what the job holds. Runs on the worker's thread after its last job."""

    def start(self) -> None:
        # A daemon, so that a job stuck on a dead disk or a silent peer cannot hold up exit.
        try:
            threads.start(self._run, self._name)
        except RuntimeError as error:
            self.faults.report("internal", f"cannot start the thread {self._name}: {error}")

    def request(self, *, last: bool = False) -> Ticket:
        """Ask for a run that starts after this call; with `last`, the thread ends after it."""
        ticket = Ticket(last=last)
        self._requests.put(ticket)
        return ticket

    def busy_for(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else monotonic() - since

    def _run(self) -> None:
        last, took = False, 0.0
        while not last:
            # Keep to the interval, but never spend more than half of the time working.
            pause = self.interval and max(self.interval - took, min(took, self.interval))
            tickets, due = self._requests_within(pause), monotonic()
            if self.gives_way and not tickets and lulls.is_coming():
                lulls.waiting.add(self.request)
                tickets = self._requests_within(lulls.PATIENCE)
                lulls.waiting.discard(self.request)
            last = any(ticket.last for ticket in tickets)
            self._busy_since = monotonic()
            succeeded = self._attempt(self.job)
            if last:
                self._attempt(self.finish)
            took, self._busy_since = monotonic() - due, None
            for ticket in tickets:
                ticket.succeeded = succeeded
                ticket.pending.release()

    def _requests_within(self, seconds: float | None) -> list[Ticket]:
        tickets = []
        with suppress(Empty):
            tickets.append(threads.take(self._requests, seconds))
            while True:
                tickets.append(self._requests.get_nowait())
        return tickets

    def _attempt(self, action: Callable[[], bool | None]) -> bool:
        try:
            return bool(action())
        except Exception as error:  # noqa: BLE001
            self.faults.report("internal", f"{self._name} failed: {error!r}", key=self._name)
            return False
