"""What one `trainstat run` has seen, once its command has ended."""

from msgspec.structs import replace

from trainstat.launch.observer import Observer
from trainstat.launch.whole_job import Attempt
from trainstat.model.status import Run
from trainstat.model.summary import VERSION, Summary
from trainstat.outputs.status import document
from trainstat.runtime import clock
from trainstat.version import __version__


def of(observer: Observer, attempts: list[Attempt], known: list[Run], *, is_whole: bool) -> Summary:
    """`is_whole` says that a record has added the other machines and attempts to those `known`."""
    command, now = observer.command, clock.wall()
    cleared = sorted(filter(observer.trusts, observer.history.cleared()), key=lambda f: f.since)
    if is_whole:
        runs = [replace(attempt.whole, command=command) for attempt in attempts]
        cleared = [finding for finding in cleared if not finding.lacks_culprit]
    else:
        own = (replace(attempt.own, command=command) for attempt in attempts)
        runs = [replace(run, findings=tuple(filter(observer.trusts, run.findings))) for run in own]
    names = {run.name for run in runs}
    return Summary(
        version=VERSION,
        release=__version__,
        status=command.status or 0,
        started=command.started,
        seconds=now - command.started,
        findings=tuple(finding for run in runs for finding in run.findings),
        cleared=tuple(cleared),
        runs=tuple(runs),
        advice=tuple(advice for run in runs for advice in run.advice),
        goodput=document.of([run for run in known if run.name in names], now, {}).goodput,
    )
