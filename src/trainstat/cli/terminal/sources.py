"""The sources that give no answer, so that what is missing is not taken for healthy."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from trainstat.cli.terminal import formats, widgets
from trainstat.model.status import Source

MAX_PROBLEMS = 3
MAX_NAMES = 3


def failing(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if source.problem is not None]


def problems(sources: Sequence[Source], *, every: bool) -> Iterator[Text]:
    if not (silent := failing(sources)):
        return
    total = formats.plural(len(sources), "source")
    yield Text(f"No answer from {len(silent):,} of {total}", widgets.WARN)
    groups = [[source] for source in silent] if every else _by_problem(silent)[:MAX_PROBLEMS]
    for first, *alike in groups:
        yield Text.assemble("  ", (first.name, "bold"), ": ", widgets.prose(first.problem or ""))
        if alike:
            names = ", ".join(source.name for source in alike[:MAX_NAMES])
            rest = f" and {len(alike) - MAX_NAMES:,} more" if len(alike) > MAX_NAMES else ""
            yield Text(f"    Likewise {names}{rest}", "dim")
    if more := len(silent) - sum(map(len, groups)):
        yield Text(f"  and {more:,} more, with other problems: see all in a pipe", "dim")


def _by_problem(sources: Sequence[Source]) -> list[list[Source]]:
    """The largest group first. Names and numbers may differ within one, but no HTTP status."""
    groups: defaultdict[str, list[Source]] = defaultdict(list)
    for source in sources:
        problem = (source.problem or "").replace(source.name, "")
        groups[re.sub(r"(status \d+)|\d+", r"\1", problem)].append(source)
    return sorted(groups.values(), key=len, reverse=True)
