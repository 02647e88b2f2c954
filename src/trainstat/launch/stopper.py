"""`--stop-on`: when to end the job, and doing so."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from trainstat.diagnosis import stopping
from trainstat.diagnosis.hang import DONE_ALONE
from trainstat.diagnosis.judge import kind
from trainstat.launch import summary_text
from trainstat.launch.observer import Observer
from trainstat.launch.offspring import Offspring
from trainstat.launch.whole_job import Attempt
from trainstat.model.finding import HALTING, Finding
from trainstat.runtime import clock, roster

STATUS = 75  # EX_TEMPFAIL
GRACE_SECONDS = 30.0  # from asking to killing
_STACK_SECONDS = 5.0
_AWAY_SECONDS = 10.0


class Stopper:
    def __init__(
        self, causes: frozenset[str], wait: float, observer: Observer, say: Callable[[str], None]
    ) -> None:
        self._causes, self._wait, self._observer, self._say = causes, wait, observer, say
        self._since: dict[tuple[object, ...], float] = {}  # when each finding became grounds
        self._ticked, self._resumed = time.monotonic(), 0.0
        self._child: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None

    @property
    def has_begun(self) -> bool:
        return self._thread is not None

    @property
    def is_counting(self) -> bool:
        return bool(self._since)

    def adopt(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child

    def tick(self) -> None:
        """Call it every second, so that it can tell when it was suspended with the job."""
        if time.monotonic() - self._ticked > _AWAY_SECONDS:
            self._since, self._resumed = {}, clock.wall()
        self._ticked = time.monotonic()

    def consider(self, attempts: list[Attempt]) -> bool:
        """Begin to stop the job if that is due, and return whether it is."""
        finding = self._decided_elsewhere(attempts) or self._due(attempts)
        # A job that was asked to end may be saving, and is its scheduler's to kill.
        if finding is None or self._child is None or roster.recent_stop(since=0):
            return False
        thread = threading.Thread(target=self._stop, args=(self._child, finding), daemon=True)
        thread.start()
        self._thread = thread
        self._observer.command = replace(self._observer.command, stopped_for=finding)
        return True

    def finish(self) -> bool:
        """Wait until nothing is left of a job that we stop. False if we did not."""
        if self._thread:
            self._thread.join()
        return self.has_begun

    def was_forestalled(self, attempts: list[Attempt]) -> bool:
        """Whether the job has just failed by itself, of something that we would stop it for."""
        last, fatal = attempts[-1:], self._causes & {"crash", *HALTING}
        findings = (f for each in last if each.own.state == "died" for f in each.whole.findings)
        own = (f for f in findings if f.cause == "crash" or f.phase not in DONE_ALONE)
        return bool(self._decided_elsewhere(attempts)) or any(f.cause in fatal for f in own)

    def _decided_elsewhere(self, attempts: list[Attempt]) -> Finding | None:
        commands = (each.whole.command for each in _latest(attempts) if self._causes)
        return next((x.stopped_for for x in commands if x and x.stopped_for), None)

    def _due(self, attempts: list[Attempt]) -> Finding | None:
        now, earlier = time.monotonic(), self._since
        grounds = {
            (each.own.id, *kind(finding)): finding
            for each in _latest(attempts)
            for finding in each.whole.findings
            if finding.cause in self._causes
            and stopping.is_warranted(each.whole, each.job, finding, self._resumed)
        }
        self._since = {key: earlier.get(key, now) for key in grounds}
        due = (key for key in grounds if key in earlier and now - earlier[key] >= self._wait)
        return next((grounds[key] for key in due), None)

    def _stop(self, child: subprocess.Popen[bytes], finding: Finding) -> None:
        self._say(summary_text.stopping(finding))
        try:
            self._save_stacks()
        finally:
            roster.note_stop(signal.SIGTERM)
            if left := Offspring(child).end(GRACE_SECONDS):
                self._say(f"trainstat: these processes outlive SIGKILL: {' '.join(map(str, left))}")

    def _save_stacks(self) -> None:
        """A rank that holds the GIL, or has no phases, gives none."""
        roster.ask_for_stacks()
        deadline, observer = time.monotonic() + _STACK_SECONDS, self._observer
        while True:
            runs = [part.run for part in observer.report().parts]
            ranks = {(run.id, r.rank): r for run in runs for r in run.ranks if r.end is None}
            if time.monotonic() >= deadline or all(rank.stack for rank in ranks.values()):
                break
            time.sleep(0.5)
        observer.stacks = {key: rank.stack for key, rank in ranks.items() if rank.stack}
        if text := summary_text.stacks([*ranks.values()]):
            self._say(text)


def _latest(attempts: list[Attempt]) -> list[Attempt]:
    """Of each name, since a launcher that has started the job again has dealt with the others."""
    return [*{each.own.name: each for each in attempts}.values()]
