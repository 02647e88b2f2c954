"""What the parser finds, and how printed values become checked fields."""

import difflib
import json
import math
import re
import unicodedata
from array import array
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from trainstat import stats
from trainstat.model.labels import as_label


class ProfilingEpoch(Struct, frozen=True, kw_only=True):
    """The profiling callback's `Epoch N completed:` block."""

    epoch: int
    time: float
    batches: int
    avg_batch_time: float


STATS: dict[str, type] = {kind.__name__: kind for kind in stats.Stats.__args__}
FIELDS = {kind.__name__: kind.__annotations__ for kind in (*STATS.values(), ProfilingEpoch)}

Printed = str | array  # type: ignore[type-arg]  # a value as printed, or a list of numbers

_finite_json = json.JSONEncoder(allow_nan=False).encode


class Record(Struct, frozen=True):
    type: str
    fields: dict[str, Any]
    source: str = ""  # the launchers' prefixes, outermost first, joined by "/"
    name: str = "default"

    def to_json(self) -> str:
        line: dict[str, Any] = {"type": self.type}
        if self.source:
            line["source"] = self.source
        if self.name != "default":
            line["name"] = self.name
        try:
            return _finite_json(line | self.fields)
        except ValueError:
            return json.dumps(line | {key: _portable(value) for key, value in self.fields.items()})


class Skipped(Struct, frozen=True):
    line: int
    cause: str
    fault: bool = True  # False if nothing was lost, as for another library's struct of that name
    source: str = ""


Event = Record | Skipped


class Cursor(Struct):
    """Where the line being read came from, and the list that its findings go to."""

    events: list[Event]
    line: int
    source: str = ""
    name: str = "default"
    depth: int = 0  # wrappers around it

    def within(self, source: str) -> str:
        return f"{self.source}/{source}" if self.source and source else self.source or source

    def skip(self, line: int, cause: str, *, fault: bool = True) -> None:
        self.events.append(Skipped(line, cause, fault, self.source))

    def found(
        self, kind: str, printed: Mapping[str, Printed], line: int, name: str, *, loose: bool
    ) -> None:
        """Add a record, or the reason that it is not one. `loose` allows JSON's spellings."""
        try:
            fields = {
                field: _convert(printed[field], field, wanted, loose)
                for field, wanted in FIELDS[kind].items()
                if field in printed
            }
            source = _label(printed.get("source"), "source") if loose else ""
            name = (loose and _label(printed.get("name"), "name")) or as_label(name, "name")
        except ValueError as error:
            self.skip(line, f"{kind}: {error}")
        else:
            self.events.append(Record(kind, fields, self.within(source), name))

    def lost(self, kind: str, line: int, cause: str, shared: int, others: bool) -> None:
        """Report what began like a `kind` and held `shared` of its fields, and maybe others."""
        if others and shared * 2 <= len(FIELDS[kind]):
            self.skip(line, f"another type that is also named {kind}", fault=False)
        else:
            self.skip(line, f"{kind}: {cause}")


def misspelling(missing: Collection[str], unknown: Collection[str]) -> str | None:
    """Name a key that is probably meant to be one of the missing fields."""
    for key in unknown:
        if close := difflib.get_close_matches(key.strip().lower(), missing, 1, 0.85):
            return f"the field is spelled {close[0]}, not {key!r}"
    return None


def unquote(printed: str) -> str:
    """The text of a JSON or Rust string. Anything else is returned as it is."""
    if not printed.startswith('"'):
        return printed
    if "\\" not in printed:
        return printed[1:-1]
    try:
        return str(json.loads(_RUST_ESCAPE.sub(_as_json, printed), strict=False))
    except ValueError:
        return printed[1:-1]


_RUST_ESCAPE = re.compile(r"\\(?:u\{([0-9a-f]{1,5})\}|[0'\\])")
_DECIMAL = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")


def _as_json(escape: re.Match[str]) -> str:
    if escape[1]:
        return json.dumps(chr(int(escape[1], 16)))[1:-1]
    return {"\\0": "", "\\'": "'"}.get(escape[0], escape[0])


def real(printed: str) -> float:
    """A float as Rust, Python or JSON spell it. serde_json writes non-finite ones as null."""
    return math.nan if printed == "null" else float(unquote(printed))


def _convert(printed: Printed, field: str, wanted: object, loose: bool) -> Any:
    if isinstance(printed, array):
        if wanted in (int, float):
            raise ValueError(f"{field} must be a number, not a list")
        return printed.tolist()
    if wanted is int:
        if printed.isdecimal():
            return int(printed) if len(printed) <= 20 else stats.as_count(int(printed), field)
        # Tools that keep every number in a double write 88 as 88.0, or as a string.
        if loose and _DECIMAL.fullmatch(text := unquote(printed).strip()):
            number = Decimal(text)
            if number == int(number):
                return stats.as_count(int(number), field)
        expected = "a whole number, 0 or more"
    elif wanted is float:
        try:
            return real(printed) if loose else float(printed)
        except ValueError:
            expected = "a number"
    else:
        expected = "a list of numbers"
    raise ValueError(f"{field} must be {expected}, not {ascii(printed[:40])[1:-1] or 'empty'}")


def _label(printed: Printed | None, key: str) -> str:
    if printed in (None, "null"):
        return ""
    if not isinstance(printed, str) or not (printed.startswith('"') or printed.isdecimal()):
        raise ValueError(f"{key} must be a string")
    text = unicodedata.normalize("NFC", unquote(printed).strip())  # one series, however typed
    if "\ufffd" in text:
        raise ValueError(f"{key} is not UTF-8; save the file in that encoding")
    return text and as_label(text, key)


def _portable(value: Any) -> Any:
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    return value
