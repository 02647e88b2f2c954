"""The status of several runs, each of which may have had several attempts."""

from msgspec.structs import replace

from trainstat.model import status
from trainstat.model.finding import HALTING, Finding, gravest_first
from trainstat.model.status import Run, Status
from trainstat.outputs.status import goodput
from trainstat.version import __version__

_RESTART_SECONDS = 120.0  # from a run's failure to the start of its next attempt


def of(runs: list[Run], now: float, errors: dict[str, int]) -> Status:
    """Of the runs with one name, the latest must come first."""
    attempts: dict[str, list[Run]] = {}
    for run in runs:
        attempts.setdefault(run.name, []).append(run)
    findings = gravest_first(finding for each in attempts.values() for finding in _current(each))
    counted = {kind: count for kind, count in errors.items() if count}
    totals = (goodput.over_attempts(_restarts(each), now) for each in attempts.values())
    made = Status(
        *(status.VERSION, now, __version__, findings, tuple(sorted(runs, key=_order)), counted),
        advice=tuple(advice for each in attempts.values() for advice in each[0].advice),
        goodput=tuple(filter(None, totals)),
    )
    live = set(made.live_findings())
    return replace(made, findings=tuple(sorted(findings, key=lambda each: each not in live)))


def _order(run: Run) -> tuple[bool, float, str]:
    return (False, 0.0, run.name) if run.state == "running" else (True, -run.last, "")


def _restarts(attempts: list[Run]) -> list[Run]:
    """The latest, after those that it carries on. In a record, they can be days apart."""
    chain = attempts[:1]
    for run in attempts[1:]:
        is_near = run.command or chain[0].started - run.last < _RESTART_SECONDS
        if run.state in ("finished", "running") or not is_near:
            break
        chain.insert(0, run)
    return chain


def _current(attempts: list[Run]) -> tuple[Finding, ...]:
    """The findings of a name's latest run. If a restart has failed too, the first cause leads."""
    latest = first = attempts[0]
    has_failed = any(finding.cause in ("crash", *HALTING) for finding in latest.findings)
    for run in attempts[1:] if has_failed else ():
        if not (run.findings and run.end and first.started - run.end.time < _RESTART_SECONDS):
            break
        first = run
    if first is latest:
        return latest.findings
    again = (replace(f, message=f"After a restart: {f.message}") for f in latest.findings)
    return (*first.findings, *again)
