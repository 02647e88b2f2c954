"""The status as a list of lines and tables: the live findings first, and then each run."""

import time
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace
from rich.console import RenderableType
from rich.text import Text

from trainstat.cli.terminal import formats, ranks, widgets
from trainstat.cli.terminal.reports import reports
from trainstat.model.finding import Finding
from trainstat.model.status import Chart, Run, Status
from trainstat.outputs.status import causes
from trainstat.outputs.status.tables import CLOCK

_SPARK_WIDTH = 20
_FORMATS = {"bytes": formats.size, "share": formats.percent}


def view(status: Status, url: str, rank: str | None, *, every: bool) -> Iterator[RenderableType]:
    """With `rank`, that rank's details in each run. With `every`, a row for every rank."""
    clock = time.strftime("%H:%M:%S", time.localtime(status.time))
    yield Text.assemble(("trainstat", "bold"), (f"  {url}  {clock}", "dim"))
    live = status.live_findings()
    if not status.runs:
        yield "No rank has reported yet. Start one: trainstat run -- COMMAND, or trainstat demo"
    elif not live and status.runs[0].state == "running":
        yield Text("No findings in a live run" if status.findings else "No findings", "green")
    for finding in live:
        run = next(run for run in status.runs if finding in run.findings)
        yield from ("", *_finding(finding, run, status.time))
    for kind, total in status.errors.items():
        yield widgets.error_line(kind, total, " in the server")

    for run in status.runs:
        yield from ("", _heading(run, status.time))
        is_open = run.state == "running" or run is status.runs[0]
        for own in run.findings if run.state != "running" else ():
            news = [f for f in status.findings if replace(f, message=own.message) == own]
            if news or is_open:
                yield from _finding(news[0] if news else own, run, status.time)
        if found := [each for each in run.ranks if each.rank == rank]:
            yield from ranks.details(run, found[0], status.time)
        elif rank is not None:
            yield f"No rank {rank} here."
        elif is_open:
            yield from _run(run, status.time, every=every)


def _finding(finding: Finding, run: Run, now: float) -> Iterator[RenderableType]:
    """A live run's finding is news. That of a run that has ended is told as its past."""
    past = run.state != "running"
    name = causes.name(finding.cause, past=past)
    where = [finding.run, finding.rank and f"rank {finding.rank}", finding.phase]
    heading = [
        Text(name[:1].upper() + name[1:], widgets.severity([finding.cause])),
        Text(", ".join(filter(None, where)), "bold"),
        Text(f"{'' if past else 'began '}{formats.age(now - finding.since)} ago", "dim"),
    ]
    yield widgets.joined(heading, "  ")
    yield widgets.prose(finding.message)
    for rank in run.ranks:
        if rank.rank == finding.rank and rank.stack and finding.cause in ("hang", "crash"):
            yield from widgets.stack_lines(rank.stack, most=3)


def _heading(run: Run, now: float) -> Text:
    states = Counter(rank.state for rank in run.ranks)
    # A run whose processes live is not "running" to its owner if they have stopped working.
    words_for_live = ("running", "hung", "silent", "waiting") if run.state == "running" else ()
    state = next((word for word in words_for_live if word in states), run.state)
    size = formats.plural(len(run.ranks), "rank")
    if (run.world_size or 0) > len(run.ranks):
        size = f"{len(run.ranks)} of {run.world_size} ranks, on this node"
    if len(states) > 1:
        size += ": " + ", ".join(f"{number} {word}" for word, number in states.items())
    when = f"started {formats.age(now - run.started)} ago"
    if end := run.end:
        ago, lasted = formats.age(now - end.time), formats.age(end.time - run.started)
        when = f"ended {ago} ago, after {lasted}"
    label = widgets.state_label(state, run.end)
    return widgets.joined([Text(run.name, "bold"), label, Text(f"{size}; {when}", "dim")], "  ")


def _run(run: Run, now: float, *, every: bool) -> Iterator[RenderableType]:
    step = formats.count(run.step)
    if step and run.planned_steps:
        step += f" of {formats.count(run.planned_steps)}"
    goodput = formats.percent(run.goodput)
    progress = {
        "step": step,
        "time left": formats.age(run.seconds_left),
        "loss": widgets.loss(run.loss, run.ranks),
        "goodput": goodput and f"{goodput} of the run's time",
    }
    speed = {
        "steps/s": formats.number(run.steps_per_second),
        "samples/s": formats.number(run.samples_per_second),
        "tokens/s": formats.number(run.tokens_per_second),
    }
    span = "recently" if run.state == "running" else "over the whole run"
    shares = {f"share of time, {span}:": widgets.phase_shares(run.phases)}
    lines = widgets.figures(progress), widgets.figures(speed, f"{CLOCK}, {span}")
    yield from filter(None, (*lines, widgets.figures(shares)))
    yield from _errors(run)
    yield from ("", *ranks.side_by_side(run, now, every=every))
    if len(run.chart_times) > 1 and run.charts:
        yield from ("", _trends(run))
        for chart in run.charts:
            if chart.left_out:
                yield Text(f"{chart.title}: {chart.left_out} more not drawn", "dim")
    for grid in reports(run, run.ranks):
        yield from ("", grid)


def _errors(run: Run) -> Iterator[Text]:
    for kind in sorted({kind for rank in run.ranks for kind in rank.errors}):
        affected = [rank for rank in run.ranks if kind in rank.errors]
        where = f"rank {affected[0].rank}" if len(affected) == 1 else f"{len(affected)} ranks"
        yield widgets.error_line(kind, sum(rank.errors[kind] for rank in affected), f" on {where}")


def _trends(run: Run) -> widgets.Grid:
    """Each line of the page's charts, as a chart of its own."""
    rows = [replace(chart, lines=(line,)) for chart in run.charts for line in chart.lines]
    span = formats.age(run.chart_times[-1] - run.chart_times[0])
    last = "Latest" if run.state == "running" else "At the end"
    columns: list[widgets.Column] = [
        ("Name", lambda chart: f"{chart.title}, {chart.lines[0].label}"),
        (f"Last {span}", _sparkline),
        (last, lambda chart: _highest(chart, chart.lines[0].values[-1:])),
        ("Highest", lambda chart: _highest(chart, chart.lines[0].values)),
        ("Unit", lambda chart: f"{chart.unit} {chart.note}" if chart.note else None),
    ]
    return widgets.Grid(columns, rows, "Trend")


def _highest(chart: Chart, values: tuple[float | None, ...]) -> str | None:
    known = (value for value in values if value is not None)
    return _FORMATS.get(chart.unit, formats.precise)(max(known, default=None))


def _sparkline(chart: Chart) -> Text:
    """The scale includes 0, so that noise does not look like a trend."""
    values = chart.lines[0].values
    known = [value for value in values if value is not None]
    low, high = min([0.0, *known]), max([float(chart.unit == "share"), *known])
    width, marks = min(_SPARK_WIDTH, len(values)), ""
    for index in range(width):
        value = values[(index + 1) * len(values) // width - 1]
        marks += " " if value is None else "▁▂▃▄▅▆▇"[round(6 * ((value - low) / (high - low or 1)))]
    return Text(marks, "steel_blue3")
