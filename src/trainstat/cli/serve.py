import os
import signal
from typing import Any

import click

from trainstat.cli.options import (
    ca_cert_option,
    endpoint_options,
    prometheus_option,
    run_option,
    usage_errors,
)
from trainstat.cli.run import rank_offset_option
from trainstat.runtime import config


@click.command()
@click.option(
    "--follow",
    multiple=True,
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    help="Also export the stats in this log, from its start and as it grows. "
    "Repeatable; - is stdin.",
)
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="SOURCE",
    help="Show these on the page, judged together, as `trainstat status` does. Repeatable.",
)
@prometheus_option
@ca_cert_option
@run_option
@rank_offset_option
@endpoint_options
def serve(
    follow: tuple[str, ...],
    sources: tuple[str, ...],
    prometheus: str | None,
    ca_cert: str | None,
    run: str | None,
    rank_offset: int,
    **settings: Any,
) -> None:
    """Serve every rank of this node until stopped.

    Ranks start a server themselves when there is none. Run this one to choose the address, TLS
    and token in one place, and to keep the endpoint up between jobs.
    """
    if os.name != "posix":
        raise click.ClickException("sharing a port between processes needs Linux or macOS")
    from trainstat.cluster.sources import Sources
    from trainstat.launch.follow import Follower
    from trainstat.launch.ranks import Ranks, Setup
    from trainstat.node.server import NodeServer
    from trainstat.outputs.http import tls_context

    with usage_errors():
        endpoint = config.endpoint(**settings)
        tls_context(endpoint)
        if endpoint.port == 0:
            raise ValueError("ranks find their server by its port, so the port cannot be 0")
        if not follow and (run or rank_offset):
            raise ValueError("--run and --rank-offset label followed logs, so they need --follow")
        config.thresholds()
        gathered = Sources(sources, settings["token_file"], ca_cert)
        if prometheus:
            gathered.add_prometheus(prometheus, None)
        inputs = {}
        if follow:
            config.disabled()  # checked now, since followers start their exporters on threads
            program = "stdin" if follow[0] == "-" else os.path.splitext(follow[0])[0]
            # With "thread", no server process can be left behind while this one stops.
            setup = Setup(program, run, rank_offset, {**settings, "serve": "thread"})
            paths = {path if path == "-" else os.path.realpath(path): path for path in follow}
            inputs = {path: Ranks(setup, path, index) for index, path in enumerate(paths.values())}
    try:
        server = NodeServer.for_operator(
            endpoint, gathered.status if sources or prometheus else None
        )
    except OSError as error:
        raise click.ClickException(str(error)) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    followers = [Follower(path, ranks) for path, ranks in inputs.items()]
    try:
        server.run()
    except KeyboardInterrupt:
        click.echo("trainstat: stopped", err=True)
    finally:
        for follower in followers:
            follower.stop()
