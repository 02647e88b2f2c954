"""Small pieces that several parts of the view use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from trainstat import catalog
from trainstat.cli.terminal import formats
from trainstat.diagnosis.nonfinite import is_loss
from trainstat.model.finding import SEVERE
from trainstat.model.stack import Stack
from trainstat.model.status import Rank

Cell = Text | str | None
Column = tuple[str, Callable[[Any], Cell]]

BAD, WARN = "bold red", "bold yellow"
_STATES = {"running": "green", "waiting": "yellow", "hung": BAD, "silent": BAD, "died": BAD}
_PHASES = {
    "startup": "grey58",
    "data": "plum3",
    "forward": "sky_blue2",
    "backward": "steel_blue3",
    "optimizer": "light_sea_green",
    "communication": "grey50",
    "checkpoint": "dark_olive_green3",
    "evaluation": "medium_purple",
    "compile": "light_salmon3",
    "other": "grey66",
}
_WORDS = ("Name", "Key", "Rank", "State", "Time", "Mostly in")  # the columns that are not numbers
_NAME_WIDTH = 40  # a longer name is folded onto more lines before a column is given up for it


def severity(causes: Iterable[str]) -> str:
    return BAD if any(cause in SEVERE for cause in causes) else WARN


def state_label(state: str) -> Text:
    return Text.assemble((state, _STATES.get(state, "dim")))


def joined(parts: Iterable[Cell], separator: str = "   ") -> Text:
    return Text(separator).join(Text.assemble(part) for part in parts if part)


def figure(label: str, value: Cell) -> Text | None:
    return (
        Text.assemble((f"{label} ", "dim"), Text.assemble(value, style="bold")) if value else None
    )


def phase_bar(phases: Mapping[str, float] | None, width: int) -> Text | None:
    bar, total = Text(), 0.0
    for phase, share in (phases or {}).items():
        total += share
        bar.append("━" * (round(total * width) - len(bar)), _phase_style(phase))
    return bar or None


def phase_shares(phases: Mapping[str, float] | None, most: int | None = None) -> Text | None:
    largest = sorted((phases or {}).items(), key=lambda item: -item[1])[:most]
    shares = [
        Text.assemble((phase, _phase_style(phase)), f" {formats.percent(share)}")
        for phase, share in largest
        if share >= 0.001
    ]
    return joined(shares, ", ") or None


def _phase_style(phase: str) -> str:
    return _PHASES.get(phase, "cyan")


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
    meaning = (catalog.ERROR_KINDS | catalog.SERVER_ERROR_KINDS).get(kind, "").replace("`", "")
    heading = (f"Exporter error: {kind}", "yellow")
    return Text.assemble(heading, f", {formats.plural(total, 'time')}{where}. {meaning}")


def stack_lines(stack: Stack, most: int | None = None) -> list[Text]:
    """Every frame, or with `most`, the innermost few of the job's own, without their folders."""
    own = [frame for frame in stack.frames if not frame.library]
    lines = []
    for frame in (own or stack.frames)[-most:] if most else stack.frames:
        place = f" {frame.file.rpartition('/')[2] if most else frame.file}:{frame.line}"
        lines.append(
            Text.assemble((f"  {frame.function}", "" if frame.library else "bold"), (place, "dim"))
        )
    if stack.exception:
        lines.append(Text("  " + ": ".join(filter(None, (stack.exception, stack.message))), "red"))
    return lines


class Grid:
    """A table without empty columns. The last columns make way on a narrow terminal."""

    def __init__(self, columns: Sequence[Column], rows: Sequence[Any], title: str = "") -> None:
        self._title = title
        cells = {heading: [cell(row) for row in rows] for heading, cell in columns}
        self._columns = [
            (heading, [Text.assemble(cell or "") for cell in column])
            for heading, column in cells.items()
            if any(column)
        ]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=None, pad_edge=False, header_style="dim")
        shown, room = list[list[Text]](), options.max_width + 2
        for heading, cells in self._columns:
            if heading == "Time" and console.color_system is None:
                continue  # a bar says nothing without its colours
            label = self._title if heading == "Name" else heading
            width = max(len(label), *(cell.cell_len for cell in cells))
            room -= 2 + min(width, _NAME_WIDTH)
            if room < 0 and len(shown) >= 2:
                break
            table.add_column(
                Text(label, "bold not dim" if heading == "Name" else ""),
                justify="left" if heading in _WORDS else "right",
                overflow="fold",
                no_wrap=width <= _NAME_WIDTH,
            )
            shown.append(cells)
        for row in zip(*shown, strict=True):
            table.add_row(*row)
        yield table
