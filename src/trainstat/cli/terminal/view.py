"""The status as a list of lines and tables: the findings first, and then each run."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace
from rich.console import RenderableType
from rich.text import Text

from trainstat.cli.terminal import formats, ranks, widgets
from trainstat.cli.terminal.reports import reports
from trainstat.model.finding import Finding
from trainstat.model.status import Chart, Run, Status

_SPARK_WIDTH = 20
_FORMATS = {"bytes": formats.size, "share": formats.percent}


def view(status: Status, url: str, rank: str | None, *, every: bool) -> Iterator[RenderableType]:
    """With `rank`, that rank's details in each run. With `every`, a row for every rank."""
    clock = time.strftime("%H:%M:%S", time.localtime(status.time))
    yield Text.assemble(("trainstat", "bold"), (f"  {url}  {clock}", "dim"))
    if not status.runs:
        yield "No rank has reported yet. Try `trainstat run -- COMMAND` or `trainstat demo`."
    elif not status.findings and status.runs[0].state == "running":
        yield Text("No findings", "green")
    for finding in status.findings:
        yield from _finding(finding, status)
    for kind, total in status.errors.items():
        yield widgets.error_line(kind, total, " in the server")

    for run in status.runs:
        yield from ("", _heading(run, status.time))
        if rank is not None:
            found = [each for each in run.ranks if each.rank == rank]
            yield from ranks.details(found[0], status.time) if found else [f"No rank {rank} here."]
        elif run.state == "running" or run is status.runs[0]:
            yield from _run(run, status, every=every)


def _finding(finding: Finding, status: Status) -> Iterator[RenderableType]:
    name = formats.cause_name(finding.cause)
    where = [finding.run, finding.rank and f"rank {finding.rank}", finding.phase]
    heading = [
        Text(name[:1].upper() + name[1:], widgets.severity([finding.cause])),
        Text(", ".join(filter(None, where)), "bold"),
        Text(f"began {formats.age(status.time - finding.since)} ago", "dim"),
    ]
    yield from ("", widgets.joined(heading, "  "), finding.message)
    for run in status.runs:
        for rank in run.ranks if finding in run.findings else ():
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
        when = f"{end.text} {ago} ago, after {lasted}"
    return widgets.joined(
        [Text(run.name, "bold"), widgets.state_label(state), Text(f"{size}; {when}", "dim")], "  "
    )


def _run(run: Run, status: Status, *, every: bool) -> Iterator[RenderableType]:
    step = formats.count(run.step)
    if step and run.planned_steps:
        step += f" of {formats.count(run.planned_steps)}"
    progress = [
        widgets.figure("step", step),
        widgets.figure("time left", formats.age(run.seconds_left)),
        widgets.figure("loss", widgets.loss(run.loss, run.ranks)),
        widgets.figure("goodput", formats.percent(run.goodput)),
    ]
    speed = [
        widgets.figure("steps/s", formats.number(run.steps_per_second)),
        widgets.figure("samples/s", formats.number(run.samples_per_second)),
        widgets.figure("tokens/s", formats.number(run.tokens_per_second)),
    ]
    yield from filter(
        None, (widgets.joined(progress), widgets.joined(speed), widgets.phase_shares(run.phases))
    )
    yield from _errors(run)
    for finding in run.findings:
        if finding not in status.findings:
            yield from _finding(finding, status)
    yield from ("", *ranks.side_by_side(run, status.time, every=every))
    if len(run.chart_times) > 1 and run.charts:
        yield from ("", _trends(run))
    for grid in reports(run.ranks):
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
    columns: list[widgets.Column] = [
        ("Name", lambda chart: f"{chart.title}, {chart.lines[0].label}"),
        (f"Last {span}", _sparkline),
        ("Latest", lambda chart: _reading(chart, lambda known: known[-1])),
        ("Highest", lambda chart: _reading(chart, max)),
    ]
    return widgets.Grid(columns, rows, "Trend")


def _reading(chart: Chart, choose: Callable[[list[float]], float]) -> str | None:
    known = [value for value in chart.lines[0].values if value is not None]
    text = _FORMATS.get(chart.unit, formats.precise)(choose(known) if known else None)
    return f"{text} {chart.unit}" if text and chart.unit.endswith("/s") else text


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
