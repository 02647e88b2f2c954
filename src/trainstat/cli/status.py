import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from trainstat.cli.options import usage_errors

if TYPE_CHECKING:
    from trainstat.cli.terminal.client import Client, NoStatus

WATCH_SECONDS = 2


@click.command()
@click.argument("url", required=False)
@click.option("--watch", is_flag=True, help="Keep showing it, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print /status.json; a line each if watched.")
@click.option("--rank", metavar="RANK", help="Show this rank's details.")
@click.option(
    "--token-file",
    metavar="FILE",
    help="Send the bearer token in this file.  [env: TRAINSTAT_TOKEN_FILE]",
)
@click.option(
    "--ca-cert",
    type=click.Path(exists=True, dir_okay=False),
    help="Trust the server's certificate if it is, or is signed by, one in this PEM file.",
)
def status(
    url: str | None,
    watch: bool,
    as_json: bool,
    rank: str | None,
    token_file: str | None,
    ca_cert: str | None,
) -> None:
    """Show a node's findings, runs and ranks, as its status page does.

    URL is a server's address, such as node7 or https://node7:23640. Without it, the TRAINSTAT_*
    variables lead to this machine's server, as they do for a job.
    """
    from trainstat.cli.terminal import screen
    from trainstat.cli.terminal.client import Client, NoStatus

    with usage_errors():
        if as_json and rank is not None:
            raise ValueError("--json prints every rank, so it cannot be used with --rank")
        client = Client(url, token_file, ca_cert)
    if watch:
        with suppress(KeyboardInterrupt):
            if as_json:
                _print_lines(_answers(client))
            else:
                screen.watch(_answers(client), client.url, rank)
        return
    try:
        document = client.fetch()
    except NoStatus as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        screen.show(document, client.url, rank)


def _answers(client: "Client") -> Iterator["dict[str, Any] | NoStatus"]:
    """A server comes and goes with its jobs, so watching goes on without one."""
    from trainstat.cli.terminal.client import NoStatus

    while True:
        try:
            yield client.fetch()
        except NoStatus as error:
            yield error
        time.sleep(WATCH_SECONDS)


def _print_lines(answers: Iterator["dict[str, Any] | NoStatus"]) -> None:
    for answer in answers:
        if isinstance(answer, dict):
            click.echo(json.dumps(answer))
        else:
            click.echo(answer, err=True)
