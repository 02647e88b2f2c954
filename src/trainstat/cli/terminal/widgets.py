"""Small pieces that several parts of the view use."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from trainstat import catalog
from trainstat.cli.terminal import formats
from trainstat.diagnosis.nonfinite import is_loss
from trainstat.model.finding import SEVERE
from trainstat.model.stack import Stack
from trainstat.model.status import Rank, ShownEnding
from trainstat.outputs.status.causes import name as cause_name

Cell = Text | str | None
Column = tuple[str, Callable[[Any], Cell]]  # a heading's second line says what it covers

BAD, WARN = "bold red", "bold yellow"
_STATES = {
    "running": "green",
    "waiting": "yellow",
    "hung": BAD,
    "silent": BAD,
    "died": BAD,
    "unknown": "italic",
}
_PHASES = {
    "startup": "grey58",
    "data": "plum3",
    "forward": "sky_blue2",
    "backward": "steel_blue3",
    "optimizer": "light_sea_green",
    "cuda_graph": "cornflower_blue",
    "communication": "grey50",
    "checkpoint": "dark_olive_green3",
    "evaluation": "medium_purple",
    "compile": "light_salmon3",
    "other": "grey66",
}
# The headings of columns that hold words, and not numbers.
_WORDS = ("Name", "Key", "Machine", "Rank", "Ranks", "State", "Time", "Largest share", "Unit")
_NAME_WIDTH = 40  # a longer name is folded onto more lines before a column is given up for it


def severity(causes: Iterable[str]) -> str:
    return BAD if any(cause in SEVERE for cause in causes) else WARN


def row_label(name: str, causes: Sequence[str]) -> Text:
    return Text(f"> {name}", severity(causes)) if causes else Text(f"  {name}")


def cause_tags(causes: Iterable[str]) -> list[Text]:
    return [
        Text(f"({cause_name(cause)})", severity([cause]))
        for cause in causes
        if cause not in ("hang", "silent", "crash")  # the state says these
    ]


def state_label(state: str, end: ShownEnding | None = None) -> Text:
    """With how it ended, in words that do not repeat the state."""
    how = ""
    if end and end.reason != "completed":
        words = end.text.removeprefix("was ")
        how = words.removeprefix(state) if words.startswith(state) else f": {end.text}"
    return Text.assemble((state, _STATES.get(state, "dim")), how)


def prose(text: str) -> Text:
    """One of our sentences, in which backticks mark code."""
    parts = enumerate(re.split("`([^`]+)`", text))
    return Text.assemble(*((part, "cyan" if index % 2 else "") for index, part in parts))


def joined(parts: Iterable[Cell], separator: str = "   ") -> Text:
    return Text(separator).join(Text.assemble(part) for part in parts if part)


def figures(values: Mapping[str, Cell], note: str = "") -> Text:
    shown = [
        Text.assemble((f"{label} ", "dim"), Text.assemble(value, style="bold"))
        for label, value in values.items()
        if value
    ]
    return joined([*shown, Text(note, "dim")] if shown else [])


def phase_bar(phases: Mapping[str, float] | None, width: int) -> Text | None:
    bar, total = Text(), 0.0
    for phase, share in (phases or {}).items():
        total += share
        bar.append("━" * (round(total * width) - len(bar)), _PHASES.get(phase, "cyan"))
    return bar or None


def phase_shares(phases: Mapping[str, float] | None, most: int | None = None) -> Text | None:
    largest = sorted((phases or {}).items(), key=lambda item: -item[1])[:most]
    shares = [
        Text.assemble((phase, _PHASES.get(phase, "cyan")), f" {formats.percent(share)}")
        for phase, share in largest
        if share >= 0.001
    ]
    return joined(shares, ", ") or None


def hit_share(share: float | None) -> Text | None:
    """A pool that mostly misses is marked even if it always has, which is no finding."""
    return None if share is None else Text(f"{formats.percent(share)}", WARN if share < 0.5 else "")


def loss(value: float | None, ranks: Iterable[Rank]) -> Cell:
    spoilt = value is None and any(
        is_loss(each.key) and each.value is None and each.nonfinite
        for rank in ranks
        for each in rank.scalars
    )
    return Text("not finite", BAD) if spoilt else formats.precise(value)


def error_line(kind: str, total: int, where: str) -> Text:
    meaning = (catalog.ERROR_KINDS | catalog.SERVER_ERROR_KINDS).get(kind, "")
    heading = (f"Exporter error: {kind}", "yellow")
    return Text.assemble(heading, f", {formats.plural(total, 'time')}{where}. ", prose(meaning))


def stack_lines(stack: Stack, most: int | None = None) -> list[Text]:
    """Every frame, or with `most`, the innermost few of the job's own, without their folders."""
    own = [frame for frame in stack.frames if not frame.library]
    lines = []
    for frame in (own or stack.frames)[-most:] if most else stack.frames:
        place = f" {frame.file.rpartition('/')[2] if most else frame.file}:{frame.line}"
        function = f"  {frame.function}", "" if frame.library else "bold"
        lines.append(Text.assemble(function, (place, "dim")))
    if stack.exception:
        lines.append(Text("  " + ": ".join(filter(None, (stack.exception, stack.message))), "red"))
    return lines


@dataclass
class Grid:
    """A table without empty columns. The last columns make way on a narrow terminal."""

    columns: Sequence[Column]
    rows: Sequence[Any]
    title: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=None, pad_edge=False, header_style="dim")
        shown, room = list[list[Text]](), options.max_width + 2
        for heading, cell_of in self.columns:
            cells = [Text.assemble(cell_of(row) or "") for row in self.rows]
            if not any(cells) or (heading == "Time" and console.color_system is None):
                continue  # a bar says nothing without its colours
            label = self.title if heading == "Name" else heading.strip()
            width = max(*map(len, label.split("\n")), *(cell.cell_len for cell in cells))
            room -= 2 + min(width, _NAME_WIDTH)
            if room < 0 and len(shown) >= 2:
                break
            table.add_column(
                Text(label, "bold not dim" if heading == "Name" else ""),
                justify="left" if heading.partition("\n")[0] in _WORDS else "right",
                overflow="fold",
                no_wrap=width <= _NAME_WIDTH,
            )
            shown.append(cells)
        for row in zip(*shown, strict=True):
            table.add_row(*row)
        yield table
