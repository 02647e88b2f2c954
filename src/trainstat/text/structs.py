"""Debug structs and JSON objects, on one line or many.

The two share a shape, so one tokeniser reads both. It never goes back over text, and each record
is reported at its own closing brace: whatever is broken around it cannot cost it.
"""

import re
from array import array
from bisect import bisect
from collections.abc import Callable

from trainstat.text.brackets import OpenBracket
from trainstat.text.records import FIELDS, STATS, Cursor, unquote

Names = Callable[[int], str | None]  # the name that holds at each position of a line

MAX_NESTING = 64
_MAX_SIZE = 16 << 20
MAX_STRAYS = 32  # lines of other output in a row that a record may be interrupted by

# A line without one of these starts no record. Each pattern is filed under text that all of its
# matches contain, which is quicker still to look for.
RECORD_STARTS = {
    "S": r"Stat(?:s|istics)",
    " completed:": r" completed:",
    "{": r"\{[ \t]*(?:[\r\n\x1b]|\Z)",
    '"': r'"(?:pool_hits|total_tensors|nodes_before|total_time|batches|log)\\*"',
    "trainstat.name": r"trainstat\.name",
}
_ANY_RECORD_START = re.compile("|".join(RECORD_STARTS.values()))

# `{:?}` of a record without a list: the usual case, which needs no tokens.
_PLAIN = {
    kind: re.compile(r"\{ " + ", ".join(rf"{f}: (?P<{f}>[-.\w]{{1,64}})" for f in fields) + r" \}")
    for kind, fields in FIELDS.items()
}
_START = re.compile(r'[{"]|[(\[]$')
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<key>\w{1,64}):\ (?P<value>[-+.\w]{1,64})(?:,|\ (?=\}))  # most members, in one step
      | (?P<word>[^\s"'{}\[\](),:\\]+|'\\?.'|\\.)
      | (?P<mark>\S)
    )""",
    re.VERBOSE,
)
_NUMBERS = re.compile(r"[-+.\w, ]{1,65536},")
_STRING = re.compile(r'".*?(?<!\\)"')
_AFTER_STRING = re.compile(r"[\s,:})\]]|$")
_OBJECT = re.compile(r'\s*(?:"|$)')
_LONGER_NAME = re.compile(r"\b[A-Z_]\w*$")
_NAME = re.compile(r'trainstat\.name"?[=:] ?(?:"([^"\\]+)"|([\w./-]+))')

# Lines of a pretty-printed value. A member is known by its end alone, so that it is found
# behind a progress bar or an unknown prefix.
_MEMBER = re.compile(r'(?:"?\w+"?: )?(?:[-+.\w"]+,|\[(?:\],?)?)|\],?|"\w+": [-+.\w"]+')
_LAST_ITEM = re.compile(r'"?-?(?:\d[-+.\deE]*|NaN|inf|Infinity|null)"?')
_CONTINUES = re.compile(r'\s*[})\]"]|\s.*[{\[(]$')
_STRUCT_CONTINUES = re.compile(r"\s*(?:\}|\.\.$|(?:r#)?\w+: .*,$)|\s+(?:r#)?\w+: .*[{\[(]$")

_SOURCE_CODE = re.compile(r" *\d+ +\|(?:  |.*\b(?:struct|impl|fn|let|const|static) )")
_NOT_JSON = re.compile(rf"""type['"”’]?\s*:\s*['"“‘]({"|".join(STATS)})\b""")  # noqa: RUF001


class Structs:
    def __init__(self, read_string: Callable[[str, str, Cursor], None]) -> None:
        self.stack: list[OpenBracket] = []
        self._read_string = read_string
        self._strays = 0

    @property
    def size(self) -> int:
        """Roughly, the bytes held."""
        return sum(opened.size for opened in self.stack)

    def feed(self, line: str, cursor: Cursor, cut: str) -> None:
        """Read one line, without trailing space. `cut` is the cause if it ends too early."""
        if self.stack:
            if part := self._continuation(line):
                self._strays = 0
                self._read(part, cursor, cut)
                return
            self._strays += 1
            if self._strays > MAX_STRAYS or _ANY_RECORD_START.search(line):
                self.close(cursor, f"cut off before line {cursor.line}")
        # `cargo run` quotes the program's source in its warnings.
        if not self.stack and _ANY_RECORD_START.search(line) and not _SOURCE_CODE.match(line):
            self._strays, before = 0, len(cursor.events)
            self._read(line, cursor, cut)
            found = self.stack or len(cursor.events) > before
            if not found and (typed := _NOT_JSON.search(line)):
                cause = "it is not valid JSON, which needs braces and straight double quotes"
                cursor.skip(cursor.line, f"{typed[1]}: {cause}")

    def close(self, cursor: Cursor, cause: str) -> None:
        for opened in self.stack:
            opened.end(cursor, cause)
        self.stack.clear()

    def _continuation(self, line: str) -> str | None:
        """The part of `line` that belongs to the open value, if any does."""
        top = self.stack[-1]
        head, _, tail = line.rpartition("  ")
        if _MEMBER.fullmatch(tail) and '"' not in head and "{" not in head:
            return tail
        if top.numbers is not None and _LAST_ITEM.fullmatch(tail):
            return tail
        if top.kind and not top.json and not line.lstrip().startswith('"'):
            if _STRUCT_CONTINUES.match(line):
                return line
        elif line.endswith(",") or _CONTINUES.match(line):
            return line
        if top.bracket == "{" and (brace := line.find("}")) >= 0 and "{" not in line[:brace]:
            return line[brace:]
        return None

    def _read(self, line: str, cursor: Cursor, cut: str) -> None:
        # With no escaped backslash left, a quote is escaped exactly when a backslash precedes it.
        line = line.replace("\\\\", "\\u005c")
        name_at = _names(line)
        stack, position = self.stack, 0
        while position < len(line):
            if not stack:
                position = self._seek(line, position, name_at, cursor)
                continue
            top = stack[-1]
            between = top.key is None and top.value == ""
            if between and top.numbers is not None and (run := _NUMBERS.match(line, position)):
                top.extend(run[0][:-1].split(","))
                position = run.end()
                continue
            if not (token := _TOKEN.match(line, position)):
                break
            position = token.end()
            key, value, word, mark = token.groups()
            if key and between:
                top.member(key, value)
            elif key:
                top.add(f"{key}: {value}")
                top.comma()
            elif word:
                top.add(word)
            elif mark == ",":
                top.comma()
            elif mark == ":":
                top.colon()
            elif mark in "{[(":
                self._open(line, position - 1, name_at, cursor)
            elif mark == "}" or (mark in "])" and top.bracket != "{"):
                self._shut(cursor)
            elif mark == '"' and (string := _string(line, position - 1)):
                top.add(string)
                if top.json or not top.kind:
                    self._look_inside(string, name_at(position) or top.name, cursor)
                position += len(string) - 1
            else:
                top.add(mark)
        if stack and not next((f for f in reversed(stack) if f.bracket == "{"), stack[-1]).pretty:
            self.close(cursor, cut)

    def _seek(self, line: str, position: int, name_at: Names, cursor: Cursor) -> int:
        """Outside any bracket: move past the next thing that could hold a record."""
        if not (start := _START.search(line, position)):
            return len(line)
        position = start.start()
        if start[0] == '"':
            if (string := _string(line, position)) and "\\" in string:
                self._look_inside(string, name_at(position) or cursor.name, cursor)
                return position + len(string)
            return position + 1
        kind = _kind(line, position)
        if kind and (plain := _PLAIN[kind].match(line, position)):
            name = name_at(position) or cursor.name
            cursor.found(kind, plain.groupdict(), cursor.line, name, loose=False)
            return plain.end()
        if kind or _OBJECT.match(line, position + 1):
            self._open(line, position, name_at, cursor)
        return position + 1

    def _open(self, line: str, position: int, name_at: Names, cursor: Cursor) -> None:
        stack, bracket = self.stack, line[position]
        kind = _kind(line, position) if bracket == "{" else None
        name = name_at(position) or (stack[-1].name if stack else cursor.name)
        opened = OpenBracket(bracket, kind, cursor.line, name)
        opened.pretty = position == len(line) - 1
        if bracket == "[" and stack and stack[-1].key == "epoch_times":
            opened.numbers = array("d")
        stack.append(opened)
        if len(stack) > MAX_NESTING:
            stack.pop(0).end(cursor, f"it nests deeper than {MAX_NESTING} brackets")
        while opened.numbers is not None and self.size > _MAX_SIZE:
            stack.pop(0).end(cursor, f"it holds more than {_MAX_SIZE >> 20} MiB")

    def _shut(self, cursor: Cursor) -> None:
        opened = self.stack.pop()
        opened.end(cursor)
        if self.stack:
            parent = self.stack[-1]
            if opened.numbers is None:
                parent.add(f"{opened.bracket}…")
            else:
                parent.add(opened.numbers)
                parent.problem = parent.problem or opened.problem

    def _look_inside(self, string: str, name: str, cursor: Cursor) -> None:
        """Loggers put printed text in strings: tracing's JSON does, and so does `{:?}`."""
        if ("{" in string or "\\n" in string) and _ANY_RECORD_START.search(string):
            self._read_string(unquote(string), name, cursor)


def named(line: str) -> str | None:
    """The last name given on a line."""
    return _names(line)(len(line))


def _names(line: str) -> Names:
    """A name holds up to the next one on its line, and the first one also for what precedes it."""
    marks = list(_NAME.finditer(line)) if "trainstat.name" in line else []
    if not marks:
        return lambda _: None
    starts = [mark.start() for mark in marks[1:]]
    names = [unquote(f'"{mark[1] or mark[2]}"') for mark in marks]
    return lambda position: names[bisect(starts, position)]


def _kind(line: str, brace: int) -> str | None:
    """Which of our names stands before this brace.

    Other text may run into the name (`3.2it/sGcStats` after a progress bar, `total_GcStats` after
    a cut-off record), but a longer name is a type name too, and starts with a capital.
    """
    before = line[max(brace - 80, 0) : brace].rstrip()
    if before.endswith("Stats"):
        for kind in STATS:
            if before.endswith(kind):
                rest = before[: -len(kind)]
                return None if rest[-1:].strip() and _LONGER_NAME.search(rest) else kind
    return None


def _string(line: str, quote: int) -> str | None:
    """The string that starts here. One that runs into other text was cut off, and is not one."""
    string = _STRING.match(line, quote) if line[quote - 1 : quote] != "\\" else None
    return string[0] if string and _AFTER_STRING.match(line, string.end()) else None
