"""Where the training thread's time goes. Only that thread writes, so nothing takes a lock."""

import threading
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

from trainstat import catalog
from trainstat.model.values import Changes, Labelled
from trainstat.runtime import clock
from trainstat.store.store import RANK, Store
from trainstat.tracking import aside

STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER = "startup", "data", "forward", "backward", "optimizer"
COMMUNICATION, CHECKPOINT, EVALUATION = "communication", "checkpoint", "evaluation"
COMPILE, OTHER = "compile", "other"
PHASES = (
    *(STARTUP, DATA, FORWARD, BACKWARD, OPTIMIZER),
    *(COMMUNICATION, CHECKPOINT, EVALUATION, COMPILE, OTHER),
)
# Shown as data, but left out of `take_wait`: a tracked loop reports its own wait.
TRACKED_DATA = ""
# Shown as communication. Unlike the program's own `phase("communication")`, it proves a wait.
WAITING = "\0waiting"

# What happens within one of these stays there, except communication.
_ENCLOSING = (EVALUATION, CHECKPOINT, COMPILE)
# The evidence that a thread is the training thread, weakest first.
OPENS_PHASE, RUNS_LOOP, RUNS_BACKWARD = 1, 2, 3

T = TypeVar("T")
Mark = dict["Account", float]


class Account:
    """The time of one phase, by itself or within an enclosing one, up to the latest change."""

    __slots__ = ("inner", "name", "opened", "phase", "seconds", "sets_aside", "shown")

    def __init__(self, name: str, phase: str, inner: dict[str, "Account"]) -> None:
        self.name, self.phase = name, phase  # as it was entered, and as it is shown
        self.inner = inner  # the accounts of the phases that are entered from this one
        self.seconds = self.shown = self.opened = 0.0
        self.sets_aside = False


class Timeline:
    """A stack of open phases. The innermost gets the time, so all add up to the rank's life."""

    def __init__(self, store: Store) -> None:
        self.since = self._born = store.born  # the latest batch, step or change of phase
        self.listener: Any = None  # told of tracked batches and of steps: see `LoopFinder`
        self.on_step: Callable[[float], None] | None = None
        self.on_change: Callable[[], None] | None = None  # called after a change of phase
        self.steps = 0
        self.pipelined = False  # the rank has sent to or received from single ranks
        self._tables: dict[str | None, dict[str, Account]] = {None: {}}
        self._accounts: list[Account] = []
        self._stack = [self._account(None, STARTUP)]
        self._owner = threading.main_thread()
        self._thread, self._evidence = self._owner.ident, 0
        self._wait_taken = 0.0
        self._progress = self.since, clock.wall() - (clock.monotonic() - self.since)
        store.sources.append(self._read)

    @property
    def phase(self) -> str:
        return self._stack[-1].phase

    @property
    def thread(self) -> threading.Thread:
        return self._owner

    def takes_probes(self) -> bool:
        """Whether this is the training thread, and not within a tracked loader."""
        ours = get_ident() == self._thread or self.claim(OPENS_PHASE)
        return ours and self._stack[-1].name != TRACKED_DATA

    def is_waiting(self) -> bool:
        return self._stack[-1].name == WAITING

    def is_training_thread(self) -> bool:
        return get_ident() == self._thread

    def claim(self, evidence: int) -> bool:
        """Make this the training thread, unless one with evidence as good is still alive."""
        if get_ident() != self._thread:
            held = max(self._evidence, OPENS_PHASE if self.since > self._born else 0)
            if evidence <= held and self._owner.is_alive():
                return False
            self._settle()
            del self._stack[1:]
            self._owner, self._thread, self._evidence = threading.current_thread(), get_ident(), 0
        if evidence > self._evidence:
            self._evidence = evidence
        return True

    def enter(self, name: str) -> float:
        """Open a phase, and return the time. Other threads than the training thread are ignored."""
        if get_ident() != self._thread and not self.claim(OPENS_PHASE):
            return clock.monotonic()
        stack = self._stack
        outer = stack[-1]
        account = outer.inner.get(name) or self._inner_account(outer, name)
        now = account.opened = clock.monotonic()
        outer.seconds += now - self.since
        self.since = now
        stack.append(account)
        if self.on_change:
            self.on_change()
        return now

    def leave(self, name: str) -> float:
        """Close the latest phase of this name, if one is open, and return the time."""
        now = clock.monotonic()
        if get_ident() == self._thread:
            stack = self._stack
            account = stack[-1]
            account.seconds += now - self.since
            self.since = now
            if account.name == name and len(stack) > 1:
                del stack[-1]
                if account.sets_aside:
                    aside.add(account.opened, now)
            else:
                self._leave_beneath(name, now)
            if self.on_change:
                self.on_change()
        return now

    def draw(self, batches: Iterator[T], now: float) -> T:
        """`next(batches)`, timed as tracked data from `now`. It inlines `enter` and `leave`."""
        stack = self._stack
        outer = stack[-1]
        account = outer.inner.get(TRACKED_DATA)
        if account is None or self.on_change or now < self.since or get_ident() != self._thread:
            self.enter(TRACKED_DATA)
        else:
            outer.seconds += now - self.since
            self.since = now
            stack.append(account)
        try:
            return next(batches)
        finally:
            if stack[-1] is account and get_ident() == self._thread and not self.on_change:
                now = clock.monotonic()
                stack[-1].seconds += now - self.since
                self.since = now
                del stack[-1]
            else:
                self.leave(TRACKED_DATA)

    def enter_from_any_thread(self, name: str) -> None:
        """For work that the training thread waits for, as it does for autograd's threads."""
        outer = self._stack[-1]
        account = outer.inner.get(name) or self._inner_account(outer, name)
        self._settle()
        self._stack.append(account)
        if self.on_change:
            self.on_change()

    def end_startup(self) -> None:
        if self._stack[0].name == STARTUP:
            self._settle()
            self._stack[0] = self._account(None, OTHER)

    def note_progress(self) -> None:
        if self.claim(RUNS_LOOP):
            self._settle()

    def take_wait(self) -> float | None:
        """The time in `data` since the previous call; None if there has never been any."""
        accounts = [table[DATA] for table in self._tables.values() if DATA in table]
        if not (accounts and self.is_training_thread()):
            return None
        taken, self._wait_taken = self._wait_taken, sum(account.seconds for account in accounts)
        return max(self._wait_taken - taken, 0.0)

    def set_aside_since(self) -> float:
        """When the open evaluation or checkpoint began; 0 if there is none."""
        return next((account.opened for account in self._stack if account.sets_aside), 0.0)

    def innermost(self) -> Account:
        return self._stack[-1]

    def mark(self) -> Mark:
        self._settle()
        return {account: account.seconds for account in self._accounts}

    def enter_since(self, name: str, mark: Mark, opened: float) -> None:
        """Open a phase that turns out to have begun at `mark`, and move the time since into it.

        Time that was already exported is not moved, since a counter must not fall.
        """
        self.enter(name)
        target = self._stack[-1]
        if target.name == name:
            target.opened = opened
            for account in self._accounts:
                if account.phase in (DATA, FORWARD, OTHER):
                    moved = max(account.seconds - max(mark.get(account, 0.0), account.shown), 0.0)
                    account.seconds -= moved
                    target.seconds += moved
                    self._wait_taken -= moved if account.name == DATA else 0.0

    def _settle(self) -> float:
        now = clock.monotonic()
        self._stack[-1].seconds += now - self.since
        self.since = now
        return now

    def _leave_beneath(self, name: str, now: float) -> None:
        """Close a phase that need not be the innermost: asyncio tasks end theirs in any order."""
        stack = self._stack
        for index in range(len(stack) - 1, 0, -1):
            if stack[index].name == name:
                closed, *inner = stack[index:]
                del stack[index:]
                if closed.sets_aside:
                    aside.add(closed.opened, now)
                for old in inner:
                    stack.append(self._inner_account(stack[-1], old.name))
                    stack[-1].opened = old.opened
                return

    def _inner_account(self, outer: Account, name: str) -> Account:
        if name in (DATA, TRACKED_DATA):
            self.end_startup()
        within = next(key for key, table in self._tables.items() if table is outer.inner)
        return self._account(within, name)

    def _account(self, within: str | None, name: str) -> Account:
        table = self._tables[within]
        if name not in table:
            phase = COMMUNICATION if name == WAITING else name or DATA
            phase = within if within and phase != COMMUNICATION else phase
            encloses = within or (name if name in _ENCLOSING else None)
            account = table[name] = Account(name, phase, self._tables.setdefault(encloses, {}))
            account.sets_aside = not within and name in (EVALUATION, CHECKPOINT)
            self._accounts.append(account)
        return table[name]

    def _read(self) -> tuple[str, Changes]:
        """Runs on any thread. It reads again if the training thread changed phase meanwhile."""
        for _ in range(100):
            since, current = self.since, self._stack[-1]
            seconds = {account: account.seconds for account in [*self._accounts]}
            seconds[current] += clock.monotonic() - since
            if self.since is since:
                break
        totals: dict[Labelled, float] = {}
        for account, value in seconds.items():
            account.shown = max(account.shown, value)  # a counter must not fall, even by rounding
            key = Labelled(catalog.PHASE_SECONDS, (account.phase,))
            totals[key] = totals.get(key, 0.0) + account.shown
        if since != self._progress[0]:  # converted once, so that it stands still in a hang
            self._progress = since, clock.wall() - (clock.monotonic() - since)
        return RANK, {**totals, catalog.LAST_PROGRESS: self._progress[1]}
