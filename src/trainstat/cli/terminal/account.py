"""What a run was, where its time was lost, and what would make it quicker."""

from collections.abc import Iterator

from rich.text import Text

from trainstat.cli.terminal import formats, widgets
from trainstat.model.status import Run, Status
from trainstat.outputs.status import causes, goodput


def command(run: Run) -> Iterator[Text]:
    if made := run.command:
        how = "" if run.state == "running" else "no status was recorded"
        how = how if made.status is None else f"status {made.status}"
        if made.stopped_for:
            how += f"{'; ' * bool(how)}stopped by trainstat: {causes.name(made.stopped_for.cause)}"
        yield widgets.joined([Text(f"$ {made.line}"), Text(how, "dim")], "  ")


def losses(run: Run, status: Status) -> Iterator[Text]:
    """With a name's latest attempt."""
    if run is next(each for each in status.runs if each.name == run.name):
        for each in status.goodput:
            if each.run == run.name and (each.attempts > 1 or run.state != "running"):
                span = f"{formats.plural(each.attempts, 'attempt')} in {formats.age(each.seconds)}"
                total = (
                    {f"goodput of {span}": formats.percent(each.share)} if each.attempts > 1 else {}
                )
                yield widgets.figures(total | {"lost to": goodput.in_words(each)})


def advice(run: Run) -> Iterator[Text]:
    for each in run.advice:
        yield Text.assemble(("Advice  ", "bold"), widgets.prose(each.message))
