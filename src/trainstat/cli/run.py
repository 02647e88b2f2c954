import logging
import os
from contextlib import ExitStack, closing
from typing import Any

import click

from trainstat.cli.options import as_variables, endpoint_options, run_option, usage_errors
from trainstat.runtime import config, roster

rank_offset_option = click.option(
    "--rank-offset",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="This node's first rank: it is added to the local ranks in torchrun's prefixes.",
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@run_option
@rank_offset_option
@endpoint_options
@click.option(
    "--no-instrument",
    is_flag=True,
    help="Leave PyTorch alone; only read what is printed.  [env: TRAINSTAT_INSTRUMENT=0]",
)
@click.option(
    "--summary",
    "summary_file",
    type=click.Path(dir_okay=False, writable=True, readable=False),
    metavar="FILE",
    help="Write the run's summary to this file, as JSON.",
)
@click.option(
    "--record",
    metavar="DIR",
    help="Keep a record there, which all of the job's machines may share, for `trainstat status`.",
)
@click.option("--quiet", is_flag=True, help="Print neither the page's address nor a summary.")
def run(
    command: tuple[str, ...],
    run: str | None,
    rank_offset: int,
    no_instrument: bool,
    summary_file: str | None,
    record: str | None,
    quiet: bool,
    **settings: Any,
) -> None:
    """Run a command, measure the PyTorch programs that it starts, and export printed stats.

    Its input, output, signals and exit status are as they would be without trainstat.

    \b
      trainstat run -- torchrun --nproc-per-node 8 train.py
      trainstat run -- cargo run --release
    """
    if os.name != "posix":
        raise click.ClickException("`run` needs Linux or macOS")
    from trainstat.launch import child, instrumenting

    child.fill_standard_streams()
    logging.getLogger("trainstat").setLevel(logging.WARNING)  # no start-up line
    with usage_errors():
        if not (disabled := config.disabled()):
            config.ranks_per_sample()
            os.environ.update(instrumenting.environment(config.instrument() and not no_instrument))
    if summary_file and not _can_create(summary_file):
        raise click.UsageError(f"--summary: the folder of {summary_file!r} is missing or read-only")
    try:
        if disabled:
            child.become(command)
        status = _run(command, run, rank_offset, settings, summary_file, record, quiet)
    except OSError as error:
        click.echo(f"trainstat: cannot run {command[0]!r}: {error.strerror}", err=True)
        status = 127 if isinstance(error, FileNotFoundError) else 126  # as shells do
    child.end_like(status)


def _can_create(file: str) -> bool:
    """One that exists, such as /dev/stdout, needs no writable folder. click has checked it."""
    return os.path.exists(file) or os.access(os.path.dirname(os.path.abspath(file)), os.W_OK)


def _run(
    command: tuple[str, ...],
    run: str | None,
    offset: int,
    settings: dict[str, Any],
    summary_file: str | None,
    record: str | None,
    quiet: bool,
) -> int:
    from trainstat.launch import child
    from trainstat.launch.ranks import Ranks, Setup
    from trainstat.launch.summary import Summarizer

    # Or every Rust project's run would be called "cargo".
    program = os.getcwd() if os.path.basename(command[0]) == "cargo" else command[0]
    with closing(roster.Roster()) as reporting, ExitStack() as stack:
        with usage_errors():
            summarizer = Summarizer(
                reporting, config.endpoint(**settings), summary_file, record, quiet
            )
            stack.callback(summarizer.close)
            ranks = Ranks(Setup(program, run, offset, settings, reporting))
            ranks.publish()
        # For the ranks that report for themselves.
        os.environ.update(as_variables(settings), **{roster.VARIABLE: reporting.path})
        if run:
            os.environ["TRAINSTAT_RUN"] = run
        status = child.run(command, ranks)
        summarizer.report(status)
        return status
