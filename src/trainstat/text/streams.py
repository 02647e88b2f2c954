"""One writer's text, put back together from the lines that carry it.

A wrapped line's content is written to an inner stream of its own, which may find another wrapper.
So wrappers nest in any order, and interleaved writers and split lines need no further handling.
"""

import re

from msgspec.structs import replace

from trainstat.text.blocks import Block, starts_block
from trainstat.text.records import Cursor
from trainstat.text.structs import Structs
from trainstat.text.wrappers import Wrapped, clean, unwrap

MAX_LINE = 8 << 20  # characters
MAX_WRAPPERS = 8
MAX_OPEN = 4096  # writers with an unfinished line or record
MAX_HELD = 64 << 20  # bytes in those; each counts for at least its share

_BREAK = re.compile(r"([\r\n])")
_FIELD = re.compile(r" {2,16}[A-Za-z_]+: ")
_OVERLONG = f"the line is longer than {MAX_LINE >> 20} MiB"


class Stream:
    def __init__(self) -> None:
        self._parts: list[str] = []  # of the unfinished line
        self._length = 0
        self._returned = False  # it has ended with CR, and LF may follow
        self._structs = Structs(_read_string)
        self._block: Block | None = None
        # Only those with something unfinished, the longest silent first, and their sizes.
        self._inner: dict[tuple[str, str], tuple[Stream, str, int]] = {}
        self._held = 0
        self._before_return: Wrapped | None = None

    @property
    def idle(self) -> bool:
        return not (
            self._parts
            or self._returned
            or self._before_return
            or self._inner
            or self._block
            or self._structs.stack
        )

    def write(self, text: str, cursor: Cursor) -> None:
        *lines, rest = _BREAK.split(text)
        for piece, ending in zip(lines[::2], lines[1::2], strict=True):
            self._append(piece, cursor)
            self._returned = ending == "\r"
            if not self._returned:
                self._take_line("\n", cursor)
        self._append(rest, cursor)

    def write_line(self, line: str, cursor: Cursor) -> None:
        """Write `line` and a line feed."""
        if self._parts or self._returned or "\r" in line or "\n" in line or len(line) > MAX_LINE:
            self.write(line + "\n", cursor)
        else:
            self._route(line, "\n", cursor)

    def close(self, cursor: Cursor, cause: str) -> None:
        if self._parts or self._returned:
            self._take_line("\n", cursor)
        while self._inner:
            self._close_inner(cursor, cause)
        self._before_return = None
        self._structs.close(cursor, cause)
        self._close_block(cursor, cause)

    def _append(self, piece: str, cursor: Cursor) -> None:
        if piece and self._returned:
            self._take_line("\r", cursor)
        while len(piece) > (room := MAX_LINE - self._length):
            self._parts.append(piece[:room])
            piece = piece[room:]
            cursor.skip(cursor.line, f"{_OVERLONG}, and was read in parts", fault=False)
            self._take_line("", cursor)
        if piece:
            if len(self._parts) > 1000 and len(self._parts[-1000]) < 1000:  # from tiny reads
                self._parts[-1000:] = ["".join(self._parts[-1000:])]
            self._parts.append(piece)
            self._length += len(piece)

    def _take_line(self, ending: str, cursor: Cursor) -> None:
        line = "".join(self._parts)
        self._parts, self._length, self._returned = [], 0, False
        self._route(line, ending, cursor)

    def _route(self, line: str, ending: str, cursor: Cursor) -> None:
        """Pass on a line that ended with LF, with CR, or ("") at the length limit."""
        line = clean(line)
        found = unwrap(line) if cursor.depth < MAX_WRAPPERS else line
        # A progress bar redraws after CR without the prefix, unless its launcher adds one again.
        if before := self._before_return:
            if isinstance(found, str) or found.kind != before.kind:
                found = replace(before, text=line)
            else:
                self._pass(replace(before, whole=True), "\n", cursor)
        if isinstance(found, str):
            self._read(found.rstrip(), ending, cursor)
        else:
            self._before_return = None if ending == "\n" else replace(found, text="")
            self._pass(found, ending, cursor)

    def _pass(self, wrapped: Wrapped, ending: str, cursor: Cursor) -> None:
        key = wrapped.kind, wrapped.key
        stream, _, size = self._inner.pop(key) if key in self._inner else (Stream(), "", 0)
        self._held -= size
        inside = _inside(cursor, wrapped.source)
        if ending != "\n":
            stream.write(wrapped.text + ending, inside)
        elif wrapped.whole:
            stream.write_line(wrapped.text, inside)
        else:
            stream.write(wrapped.text, inside)
        if not stream.idle:
            size = max(stream._length + stream._held + stream._structs.size, MAX_HELD // MAX_OPEN)
            self._inner[key] = stream, wrapped.source, size
            self._held += size
            while self._held > MAX_HELD:
                limit = f"{MAX_OPEN} prefixes or {MAX_HELD >> 20} MiB"
                self._close_inner(cursor, f"dropped, with more than {limit} unfinished")

    def _close_inner(self, cursor: Cursor, cause: str) -> None:
        stream, source, size = self._inner.pop(next(iter(self._inner)))
        self._held -= size
        stream.close(_inside(cursor, source), cause)

    def _read(self, line: str, ending: str, cursor: Cursor) -> None:
        if self._inner and _FIELD.match(line) and not (self._block or self._structs.stack):
            self._reclaim(cursor)
        structs, found = self._structs, len(cursor.events)
        structs.feed(line, cursor, "the line ends inside it" if ending else _OVERLONG)
        header = starts_block(line)
        if self._block:
            has_struct = len(cursor.events) > found or (structs.stack and structs.stack[-1].kind)
            if header or has_struct or not self._block.feed(line):
                self._close_block(cursor, f"cut off before line {cursor.line}")
        if header:
            structs.close(cursor, f"cut off before line {cursor.line}")
            self._block = Block(header, cursor)

    def _reclaim(self, cursor: Cursor) -> None:
        """`println!("{step}: {stats:#?}")` looks like srun's prefix, until its second line."""
        key = next(reversed(self._inner))
        stream, _, size = self._inner[key]
        stack = stream._structs.stack
        opened = stack[-1] if stack else stream._block
        if key[0] in ("srun", "compose") and opened and opened.line == cursor.line - 1:
            self._structs, self._block = stream._structs, stream._block
            self._held -= size
            del self._inner[key]

    def _close_block(self, cursor: Cursor, cause: str) -> None:
        if self._block:
            self._block.close(cursor, cause)
            self._block = None


def _inside(cursor: Cursor, source: str) -> Cursor:
    return Cursor(cursor.events, cursor.line, cursor.within(source), cursor.name, cursor.depth + 1)


def _read_string(text: str, name: str, cursor: Cursor) -> None:
    if cursor.depth < MAX_WRAPPERS:
        stream, inside = Stream(), replace(cursor, name=name, depth=cursor.depth + 1)
        stream.write(text, inside)
        stream.close(inside, "the string that holds it ends")
