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
from trainstat.cli.terminal.widgets import WARN, prose
from trainstat.diagnosis.words import printable
from trainstat.model.status import Status

_Answer = dict[str, Any] | Exception
_PIPE_WIDTH = 10_000  # no line is wrapped, so grep finds whole sentences


def show(answers: Iterable[_Answer], url: str, rank: str | None, *, watch: bool) -> None:
    console = _console()
    frames = (_render(answer, url, rank, every=not console.is_terminal) for answer in answers)
    if watch and console.is_interactive:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for frame in frames:
                live.update(frame, refresh=True)
    else:
        for frame in frames:
            write(Group(frame, "") if watch else frame)


def write(frame: RenderableType) -> None:
    with (console := _console()).capture() as captured:
        console.print(frame)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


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


def _render(answer: _Answer, url: str, rank: str | None, *, every: bool) -> RenderableType:
    if isinstance(answer, Exception):
        return Text.assemble(prose(f"trainstat: {answer}"), style=WARN)
    status = msgspec.convert(formats.all_printable(answer), Status)
    return Group(*view(status, url, rank and printable(rank), every=every))
