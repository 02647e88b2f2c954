"""One open bracket of Debug or JSON text, and whether it turns out to be a record."""

from array import array

from trainstat.text.records import FIELDS, Cursor, Printed, misspelling, real, unquote

MAX_ITEMS = 1_000_000  # in `epoch_times`, the one part of a record that can grow
_MAX_VALUE = 400  # characters: `{:.2}` of the largest double takes 312
_KEYS = {"type", "source", "name"}.union(*FIELDS.values())


class OpenBracket:
    """Keeps only what a record could need, so that its size is bounded whatever the text holds."""

    def __init__(self, bracket: str, kind: str | None, line: int, name: str) -> None:
        self.bracket = bracket
        self.kind = kind  # the name before a Debug struct's brace, if it is one of ours
        self.line = line
        self.name = name
        self.pretty = False  # whether it may go on past the end of a line
        self.json = False
        self.fields: dict[str, Printed] = {}
        self.unknown: list[str] = []
        self.numbers: array[float] | None = None  # set for the list under `epoch_times`
        self.problem: str | None = None
        self.key: str | None = None
        self.value: Printed = ""

    @property
    def size(self) -> int:
        """Roughly, the bytes held."""
        lists = self.numbers or (), self.value, self.fields.get("epoch_times", "")
        return _MAX_VALUE * (2 + len(self.fields) + len(self.unknown)) + 8 * sum(map(len, lists))

    def add(self, value: Printed) -> None:
        if self.value == "" and isinstance(value, array):
            self.value = value
        else:
            before, after = (v if isinstance(v, str) else "[…]" for v in (self.value, value))
            text = f"{before} {after}" if before else after
            self.value = text if len(text) <= _MAX_VALUE else text[:_MAX_VALUE] + "…"

    def colon(self) -> None:
        if self.key is None and isinstance(self.value, str) and self.numbers is None:
            if not (self.fields or self.unknown):
                self.json = self.value.startswith('"')
            self.key, self.value = unquote(self.value), ""
        else:
            self.add(":")

    def comma(self) -> None:
        key, value = self.key, self.value
        self.key, self.value = None, ""
        if key is not None:
            self.member(key, value)
        elif self.numbers is not None and value != "":
            self.extend([value if isinstance(value, str) else "[…]"])
        elif self.json and value != "":
            self.problem = self.problem or f"{value[:40]!a} has no key"

    def member(self, key: str, value: Printed) -> None:
        if key not in _KEYS:
            if len(self.unknown) < 32:
                self.unknown.append(key)
        elif key in self.fields:
            self.problem = self.problem or f"{key} appears twice"
        else:
            self.fields[key] = value

    def extend(self, items: list[str]) -> None:
        if self.numbers is None or self.problem:
            return
        if len(self.numbers) + len(items) > MAX_ITEMS:
            self.problem = f"epoch_times has more than {MAX_ITEMS:,} items"
            return
        for item in items:
            try:
                self.numbers.append(real(item.strip()))
            except ValueError:
                self.problem = f"epoch_times must hold numbers, not {item.strip()[:40]!a}"
                return

    def end(self, cursor: Cursor, cut: str | None = None) -> None:
        """Report this bracket if it is ours. `cut` says why it ended without its bracket."""
        self.comma()
        if self.json:
            self._end_object(cursor, cut)
        elif self.kind:
            self._end_struct(self.kind, cursor, cut)

    def _end_struct(self, kind: str, cursor: Cursor, cut: str | None) -> None:
        missing = [field for field in FIELDS[kind] if field not in self.fields]
        if cause := cut or self.problem or _lacks(missing):
            shared = len(FIELDS[kind]) - len(missing)
            others = len(self.unknown) + len(self.fields) - shared
            # One strange field before a cut may be a newer release's.
            cursor.lost(kind, self.line, cause, shared, others > (1 if cut else 0))
        else:
            cursor.found(kind, self.fields, self.line, self.name, loose=False)

    def _end_object(self, cursor: Cursor, cut: str | None) -> None:
        stated = self.fields.get("type", "")
        stated = unquote(stated) if isinstance(stated, str) else ""
        kind = stated if stated in FIELDS else self._resembles()
        if kind is None:
            return
        if kind == self.kind:  # `println!("GcStats {json}")`
            stated = stated or kind
        missing = [field for field in FIELDS[kind] if field not in self.fields]
        cause = cut or self.problem or misspelling(missing, self.unknown)
        if kind == "ProfilingStats" and len(missing) < len(FIELDS[kind]):
            missing = []  # each of its fields can be unmeasured
        cause = cause or _lacks(missing)
        # serde writes GraphFreezingStats without a name.
        if stated != kind and (kind != "GraphFreezingStats" or stated.endswith("Stats")):
            cause = cause or f'its fields need "type": "{kind}"' + (
                f", not {stated!a}" if stated else ""
            )
        if cause:
            cursor.skip(self.line, f"{kind}: {cause}")
        else:
            cursor.found(kind, self.fields, self.line, self.name, loose=True)

    def _resembles(self) -> str | None:
        """The type whose fields this object has all of, or has several of and nothing else."""
        keys = self.fields.keys() - {"type", "source", "name"}
        for kind, fields in FIELDS.items():
            if fields.keys() <= keys or (
                len(keys) > 2 and keys <= fields.keys() and not self.unknown
            ):
                return kind
        return None


def _lacks(missing: list[str]) -> str | None:
    return f"it lacks {', '.join(missing)}" if missing else None
