import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click
import msgspec

from trainstat.cli.options import usage_errors
from trainstat.model.status import Status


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
@click.option(
    "--check",
    is_flag=True,
    help="Exit with 0 without findings, 1 without an answer, 3 with a finding in a live run, "
    "and 4 with findings only in ended runs.",
)
def status(watch: bool, as_json: bool, rank: str | None, check: bool, **server: Any) -> None:
    """Show a node's findings, runs and ranks, as its status page does.

    URL is a server's address, such as node7 or https://node7:23640. Without it, the TRAINSTAT_*
    variables lead to this machine's server, as they do for a job.
    """
    from trainstat.cli.terminal import screen
    from trainstat.cli.terminal.client import Client, NoStatus

    with usage_errors():
        if as_json and rank is not None:
            raise ValueError("--json prints every rank, so it cannot be used with --rank")
        if check and watch:
            raise ValueError("--check exits with its verdict, so it cannot be used with --watch")
        client = Client(**server)
    document = {} if watch else client.fetch()
    answers: Iterable[dict[str, Any] | NoStatus] = client.watch() if watch else [document]
    with suppress(KeyboardInterrupt):
        if not as_json:
            screen.show(answers, client.url, rank, watch=watch)
        else:
            for answer in answers:
                if isinstance(answer, NoStatus):
                    click.echo(answer, err=True)
                else:
                    click.echo(json.dumps(answer, indent=None if watch else 2))
    if check and document["findings"]:
        sys.exit(3 if msgspec.convert(document, Status).live_findings() else 4)
