"""What is wrong, or else how far it is known that nothing is."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from trainstat.cli.terminal import formats, sources, widgets
from trainstat.model.finding import Finding
from trainstat.model.status import Run, Status
from trainstat.outputs.status import causes


def told(finding: Finding, run: Run, status: Status) -> Iterator[RenderableType]:
    """A live run's finding is news. That of any other run is told as its past."""
    past = run.state != "running"
    name = causes.name(finding.cause, past=past)
    if finding.reason:
        name += f" ({finding.reason})"
    # In a machine's own status, its name says nothing.
    is_local = not status.sources and all(rank.host == finding.host for rank in run.ranks)
    where = [finding.run, None if is_local else finding.host, _culprits(finding), finding.phase]
    heading = [
        Text(name[:1].upper() + name[1:], widgets.severity([finding.cause])),
        Text(", ".join(filter(None, where)), "bold"),
        Text(f"{'' if past else 'began '}{formats.age(status.time - finding.since)} ago", "dim"),
    ]
    yield widgets.joined(heading, "  ")
    yield widgets.prose(finding.message)
    for rank in run.ranks:
        if rank.rank == finding.rank and rank.stack and finding.cause in ("hang", "crash"):
            yield from widgets.stack_lines(rank.stack, most=3)


def none_live(status: Status) -> Text:
    """Green only if all of the job can be seen."""
    words = "No findings in a live run" if status.findings else "No findings"
    states = {rank.state for run in status.runs if run.state == "running" for rank in run.ranks}
    if sources.failing(status.sources) or "unknown" in states:
        return Text(f"{words} among the machines that answer")
    return Text(words, "green")


def _culprits(finding: Finding) -> str | None:
    if len(finding.ranks) > 1:
        return f"ranks {formats.spans(finding.ranks)}"
    rank = finding.ranks[0] if finding.ranks else finding.rank
    return rank and f"rank {rank}"
