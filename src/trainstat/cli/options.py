"""Options that several commands share. An unset one is None, which defers to its variable."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

from trainstat.runtime.config import DEFAULT_HOST, DEFAULT_LINGER, DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., object])

run_option = click.option("--run", metavar="NAME", help="The run label.  [env: TRAINSTAT_RUN]")
prometheus_option = click.option(
    "--prometheus", metavar="URL", help="Take the ranks' facts from this Prometheus."
)
ca_cert_option = click.option(
    "--ca-cert",
    type=click.Path(exists=True, dir_okay=False),
    help="Trust a source's certificate if it is, or is signed by, one in this PEM file.",
)

_ENDPOINT = (
    ("--host", "host", "ADDRESS", str, f"Address to listen on; {DEFAULT_HOST} by default."),
    ("--port", "port", "PORT", int, f"Port to listen on; {DEFAULT_PORT} by default."),
    ("--dir", "directory", "DIR", str, "Where the node directory goes; /tmp by default."),
    ("--linger", "linger", "SECONDS", float, f"Keep ended ranks; {DEFAULT_LINGER:g} by default."),
    ("--token-file", "token_file", "FILE", str, "Require the bearer token in this file."),
    ("--tls-cert", "tls_cert", "FILE", str, "Serve HTTPS with this PEM certificate."),
    ("--tls-key", "tls_key", "FILE", str, "The certificate's key."),
)  # fmt: skip


def endpoint_options(command: F) -> F:
    """Add the options whose names are the keywords of both `config.endpoint` and `start`."""
    for flag, name, metavar, kind, text in reversed(_ENDPOINT):
        help = f"{text}  [env: {_variable(flag)}]"
        command = click.option(flag, name, metavar=metavar, type=kind, help=help)(command)
    return command


def as_variables(settings: dict[str, object]) -> dict[str, str]:
    """The endpoint options that were given, for a program that may change its directory."""
    return {
        _variable(flag): os.path.abspath(os.path.expanduser(str(value)))
        if metavar in ("DIR", "FILE")
        else str(value)
        for flag, name, metavar, _, _ in _ENDPOINT
        if (value := settings[name]) is not None
    }


def _variable(flag: str) -> str:
    return f"TRAINSTAT_{flag[2:].upper().replace('-', '_')}"


@contextmanager
def usage_errors() -> Iterator[None]:
    """Show a bad setting as one line instead of a traceback."""
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from None
