"""The `trainstat` command."""

import click

from trainstat.cli.compare import compare
from trainstat.cli.demo import demo
from trainstat.cli.parse import parse
from trainstat.cli.run import run
from trainstat.cli.serve import serve
from trainstat.cli.status import status
from trainstat.version import __version__


@click.group(
    commands=[compare, demo, parse, run, serve, status],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="trainstat")
def main() -> None:
    """Export ML training metrics to Prometheus and OpenTelemetry."""
