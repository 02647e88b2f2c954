"""Put the view on a terminal, or into a pipe as plain text."""

import io
import sys
from collections.abc import Iterable
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from trainstat.cli.terminal import formats
from trainstat.cli.terminal.view import view
from trainstat.cli.terminal.widgets import WARN
from trainstat.diagnosis.words import printable
from trainstat.model.status import Status

_PIPE_WIDTH = 10_000  # no line is wrapped, so grep finds whole sentences


def show(document: dict[str, Any], url: str, rank: str | None) -> None:
    console = _console()
    _print(console, _render(console, document, url, rank))


def watch(answers: Iterable[dict[str, Any] | Exception], url: str, rank: str | None) -> None:
    console = _console()
    frames = (
        Text(f"trainstat: {answer}", WARN)
        if isinstance(answer, Exception)
        else _render(console, answer, url, rank)
        for answer in answers
    )
    if console.is_interactive:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for frame in frames:
                live.update(frame, refresh=True)
    else:
        for frame in frames:
            _print(console, Group(frame, ""))


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name need not fit the locale's encoding
    terminal = sys.stdout.isatty()
    return Console(
        force_terminal=terminal,
        width=None if terminal else _PIPE_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def _render(
    console: Console, document: dict[str, Any], url: str, rank: str | None
) -> RenderableType:
    status = msgspec.convert(formats.all_printable(document), Status)
    rank = None if rank is None else printable(rank)
    return Group(*view(status, url, rank, every=not console.is_terminal))


def _print(console: Console, frame: RenderableType) -> None:
    with console.capture() as captured:
        console.print(frame)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
