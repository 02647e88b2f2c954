from pathlib import Path

import click
import msgspec

from trainstat.model.status import Run

_SOURCE = click.Path(exists=True)


@click.command()
@click.argument("a", type=_SOURCE)
@click.argument("b", type=_SOURCE)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare(a: str, b: str, as_json: bool) -> None:
    """Show what has changed from run A to run B, and which phase explains it.

    Each is the file of `trainstat run --summary`, or the directory of `--record`.
    """
    from trainstat.cli.terminal import comparison as view
    from trainstat.cluster import comparison

    made = comparison.compare((a, b), _run(a), _run(b))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(made)))
    else:
        view.show(made)


def _run(source: str) -> Run:
    from trainstat.cluster import comparison, sources
    from trainstat.cluster.merge import merge
    from trainstat.diagnosis.words import printable
    from trainstat.runtime import clock

    found = merge(sources.read(Path(source)), clock.wall())
    if run := comparison.chosen(found.runs):
        return run
    problem = next((each.problem for each in found.sources if each.problem), None)
    raise click.ClickException(printable(problem or f"no run in {source} made a step"))
