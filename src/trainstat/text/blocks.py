"""The forms that are a header and some labelled lines: both `Display` texts and epoch blocks."""

import re

from trainstat.text.records import Cursor
from trainstat.text.structs import MAX_STRAYS, named

_HEADER = re.compile(
    r"(?:(?P<OptimizationStats>Optimization Statistics:)"
    r"|(?P<ProfilingStats>=== Profiling Statistics ===)"
    r"|(?P<ProfilingEpoch>Epoch (?P<epoch>\d{1,40}) completed:))$"
)
_LABELLED = re.compile(r"\s{1,16}[A-Za-z][\w /()-]{0,60}: \S")


def _lines(*templates: str) -> list[re.Pattern[str]]:
    return [re.compile(re.sub(r"<(\w+)>", r"(?P<\1>\\S{1,400})", line)) for line in templates]


# Each ends with something that shows its last number to be whole.
_FORMS = {
    "OptimizationStats": _lines(
        r"Nodes: <nodes_before> -> <nodes_after> \(",
        r"Memory: <memory_before> -> <memory_after> bytes",
        r"Compute Cost: <compute_cost_before> -> <compute_cost_after> \(",
        r"Fused Chains: <fused_chains>$",
        # The μ does not survive every console or log splitter.
        r"Optimization Time: <optimization_time_us> (?:u|\?\??|[^\x00-\x7f]{1,4})s",
    ),
    # The epoch summary after these is optional, and no metric needs it.
    "ProfilingStats": _lines(
        r"Total time: <total_time>s$",
        r"Samples/sec: <samples_per_sec>$",
        r"Batches/sec: <batches_per_sec>$",
        r"Avg batch time: <avg_batch_time>s$",
    ),
    "ProfilingEpoch": _lines(
        r"(?:^|  )Time: <time>s$",
        r"Batches: <batches> \(<avg_batch_time>s avg\)",
    ),
}


def starts_block(line: str) -> re.Match[str] | None:
    if line.endswith(("Statistics:", "Statistics ===", " completed:")):
        return _HEADER.search(line, max(len(line) - 64, 0))
    return None


class Block:
    """A block from its header on. `close` reports it, as a record or as lost."""

    def __init__(self, header: re.Match[str], cursor: Cursor) -> None:
        self.line = cursor.line
        self._kind = str(header.lastgroup)
        self._name = named(header.string) or cursor.name
        self._awaited = list(_FORMS[self._kind])
        self._fields = {"epoch": header["epoch"]} if header["epoch"] else {}
        self._others = False
        self._strays = 0

    def feed(self, line: str) -> bool:
        """Read one line, and return whether the block goes on after it."""
        end = line[-2000:]
        for pattern in _FORMS[self._kind]:
            if match := pattern.search(end):
                if pattern not in self._awaited:  # from a block whose header was lost
                    return False
                self._awaited.remove(pattern)
                self._fields.update(match.groupdict())
                self._strays = 0
                return bool(self._awaited)
        # Another library prints this header above other labels. An unknown label directly below
        # the header shows that; further down, it could be any other output.
        if not self._strays and len(self._fields) <= 1 and _LABELLED.match(line):
            self._others = self._others or not line.lstrip().startswith(("Nodes:", "Time:"))
        self._strays += 1
        return self._strays <= MAX_STRAYS

    def close(self, cursor: Cursor, cause: str) -> None:
        if not self._awaited:
            return cursor.found(self._kind, self._fields, self.line, self._name, loose=False)
        awaited = next(iter(self._awaited[0].groupindex))
        cause = f"{cause}, with no readable line for {awaited}"
        return cursor.lost(self._kind, self.line, cause, len(self._fields), self._others)
