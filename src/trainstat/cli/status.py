import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
import msgspec

from trainstat.cli.options import ca_cert_option, prometheus_option, usage_errors
from trainstat.model.status import Status

if TYPE_CHECKING:
    from trainstat.cluster.sources import Sources

WATCH_SECONDS = 2
_Answer = dict[str, Any] | Exception


@click.command()
@click.argument("url", nargs=-1, metavar="[SOURCE]...")
@prometheus_option
@click.option("--watch", is_flag=True, help="Keep showing it, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print /status.json; a line each if watched.")
@click.option("--rank", metavar="RANK", help="Show this rank's details.")
@click.option(
    "--token-file",
    metavar="FILE",
    help="Send the bearer token in this file.  [env: TRAINSTAT_TOKEN_FILE]",
)
@ca_cert_option
@click.option(
    "--check",
    is_flag=True,
    help="Exit with 0 without findings, 1 if a named source has no answer, 3 with a finding in "
    "a live run, and 4 with findings only in ended runs.",
)
def status(
    url: tuple[str, ...],
    prometheus: str | None,
    watch: bool,
    as_json: bool,
    rank: str | None,
    token_file: str | None,
    ca_cert: str | None,
    check: bool,
) -> None:
    """Show a job's findings, runs and ranks, as its status page does.

    A SOURCE is a server such as node7 or https://node7:23640, a list such as node[01-16], the
    directory of `trainstat run --record` or the file of `--summary`. All are judged together. With
    none, it shows your runs on this machine, which the TRAINSTAT_* variables lead to, and asks a
    Slurm allocation's other machines.
    """
    from trainstat.cli.terminal import screen
    from trainstat.cluster.sources import Sources

    with usage_errors():
        if as_json and rank is not None:
            raise ValueError("--json prints every rank, so it cannot be used with --rank")
        if check and watch:
            raise ValueError("--check exits with its verdict, so it cannot be used with --watch")
        asked = Sources(url, token_file, ca_cert)
        if prometheus:
            asked.add_prometheus(prometheus, token_file)
        elif not url:
            asked.add_own(token_file)
    first = _ask(asked)
    if isinstance(first, Exception) and not watch:
        raise click.ClickException(str(first))
    answers = _watch(asked, first) if watch else [first]
    with suppress(KeyboardInterrupt):
        if not as_json:
            screen.show(answers, asked.name, rank, watch=watch)
        else:
            for answer in answers:
                if isinstance(answer, Exception):
                    click.echo(answer, err=True)
                else:
                    click.echo(json.dumps(answer, indent=None if watch else 2))
    if check:
        sys.exit(_verdict(msgspec.convert(first, Status), are_named=bool(url or prometheus)))


def _ask(sources: "Sources") -> _Answer:
    from trainstat.cluster.client import NoAnswer

    try:
        if server := sources.lone_server:  # of any release, and it remembers more
            return server.fetch()
        found = sources.status()
        problems = [source.problem for source in found.sources if source.problem]
        if not found.runs and len(problems) == len(found.sources):
            if sources.own:  # it may be of an older release
                return sources.own.fetch()
            more = f" ({len(problems) - 1} more sources have no answer.)" if problems[1:] else ""
            raise NoAnswer(problems[0] + more)
    except NoAnswer as error:
        return error
    return json.loads(msgspec.json.encode(found))  # type: ignore[no-any-return]


def _watch(sources: "Sources", answer: _Answer) -> Iterator[_Answer]:
    """A server comes and goes with its jobs, so watching goes on without one."""
    while True:
        yield answer
        time.sleep(WATCH_SECONDS)
        answer = _ask(sources)


def _verdict(found: Status, *, are_named: bool) -> int:
    if found.live_findings():
        return 3
    if are_named and any(source.problem for source in found.sources):
        return 1
    return 4 if found.findings else 0
