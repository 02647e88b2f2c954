"""Which findings have appeared or cleared, of those that this command is to tell of."""

import time
from collections.abc import Callable

from trainstat.diagnosis.judge import kind
from trainstat.launch.whole_job import Attempt
from trainstat.model.finding import Finding

_CRASH_SECONDS = 3.0  # in which a later report may show that another rank failed first
_Key = tuple[str, tuple[object, ...]]


class News:
    def __init__(self) -> None:
        self._seen: dict[_Key, float] = {}  # when each was first found
        self._told: dict[_Key, Finding] = {}
        self._live = False

    @property
    def has_open(self) -> bool:
        """Whether a finding is yet to be told of, or may clear."""
        return bool(self._seen.keys() - self._told.keys() or self._live)

    def update(
        self, attempts: list[Attempt], trusts: Callable[[Finding], bool], *, final: bool
    ) -> tuple[list[Finding], list[Finding]]:
        """The new ones, and those that have cleared."""
        now = time.monotonic()
        # The driver may tell of a broken GPU late, and that calls for another action.
        found = {
            (attempt.own.id, (*kind(finding), finding.reason == "gpu_fault")): finding
            for attempt in attempts
            for finding in attempt.whole.findings
            if _is_ours(attempt, finding) and (attempt.has_others or trusts(finding))
        }
        self._seen = {key: self._seen.get(key, now) for key in found}
        new = {
            key: finding
            for key, finding in found.items()
            if key not in self._told
            and (final or finding.cause != "crash" or now - self._seen[key] >= _CRASH_SECONDS)
        }
        # Some causes are not looked for while a run stands still or goes down.
        steady = {each.own.id for each in attempts if each.is_steady}
        gone = [key for key in self._told if key not in found and key[0] in steady]
        cleared = [self._told.pop(key) for key in gone]
        self._told |= new
        running = {each.own.id for each in attempts if each.own.state == "running"}
        self._live = any(id in running for id, _ in self._told)
        return [*new.values()], cleared


def _is_ours(attempt: Attempt, finding: Finding) -> bool:
    """Of the commands that share a record, the culprit's tells of it, or else the first rank's."""
    known = [rank.rank for rank in attempt.job.ranks]
    teller = next((rank for rank in finding.ranks if rank in known), known[0] if known else None)
    return any(rank.rank == teller for rank in attempt.own.ranks)
