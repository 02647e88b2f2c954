"""Bytes in, records out. How the bytes are split into reads makes no difference."""

import codecs
import re

from trainstat.text.records import Cursor, Event
from trainstat.text.streams import Stream
from trainstat.text.structs import RECORD_STARTS

# Nearly every line of a log is of no interest. While nothing is unfinished, whole reads are
# searched for these, and the lines between them are never split, only counted.
# CRI may split a line anywhere, so each of its partial lines counts.
_STARTS = {
    part: re.compile(pattern)
    for part, pattern in {**RECORD_STARTS, "P": r"P(?<=std(?:out|err) P)"}.items()
}

_BOMS = {
    "utf-32": re.compile(rb"\xff\xfe\0\0.\0\0\0|\0\0\xfe\xff\0\0\0.", re.DOTALL),
    "utf-16": re.compile(rb"\xff\xfe[\t-~]\0|\xfe\xff\0[\t-~]"),  # what PowerShell's `>` writes
}


class Parser:
    def __init__(self) -> None:
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._stream = Stream()
        self._cursor = Cursor([], 1)

    def feed(self, data: bytes) -> list[Event]:
        """The records, and the skipped ones, that `data` completes."""
        return self._run(data, None)

    def close(self, cause: str = "the input ends inside it") -> list[Event]:
        return self._run(b"", cause)

    def next_file(self) -> None:
        """Number lines from 1 again. A record may go on from the previous file."""
        self._cursor.line = 1

    def _run(self, data: bytes, end: str | None) -> list[Event]:
        cursor = self._cursor
        cursor.events = []
        line = cursor.line
        try:
            self._scan(self._decode(data, end is not None))
            if end is not None:
                self._stream.close(cursor, end)
        except Exception as error:  # noqa: BLE001 - a bug here must not cost the rest of the log
            cursor.skip(cursor.line, f"a bug in trainstat lost some input: {error!r}")
            self._stream, cursor.line = Stream(), line + data.count(b"\n")
        return cursor.events

    def _decode(self, data: bytes, last: bool) -> str:
        if self._decoder is None:
            data = self._head = self._head + data
            if len(data) < 8 and not last:
                return ""
            encoding = next((name for name, bom in _BOMS.items() if bom.match(data)), "utf-8")
            self._decoder, self._head = codecs.getincrementaldecoder(encoding)("replace"), b""
        text = self._decoder.decode(data, last)
        # A file that was truncated under its writer starts with a run of NULs.
        return text.replace("\0", "") if "\0" in text else text

    def _scan(self, text: str) -> None:
        stream, cursor, position = self._stream, self._cursor, 0
        possible = [pattern for part, pattern in _STARTS.items() if part in text]
        starts = iter(
            sorted(match.start() for pattern in possible for match in pattern.finditer(text))
        )
        while True:
            if stream.idle:
                found = next((start for start in starts if start >= position), len(text))
                start = text.rfind("\n", position, found) + 1 or position
                cursor.line += text.count("\n", position, start)
                position = start
            end = text.find("\n", position)
            if end < 0:
                return stream.write(text[position:], cursor)
            stream.write_line(text[position:end], cursor)
            cursor.line += 1
            position = end + 1
