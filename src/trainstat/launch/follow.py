"""Reading a log while it is written, rotated and truncated."""

import os
import select
import stat
import threading
from io import FileIO

from trainstat.launch.ranks import Ranks
from trainstat.runtime import clock
from trainstat.store.faults import log
from trainstat.text.parser import Parser
from trainstat.text.records import Event

_CHUNK = 1 << 18
_MARK = 1024
_POLL_SECONDS = 0.1
# How long an unfinished copy may stand still before it is taken for a new log that begins alike.
_SHORT_COPY_SECONDS = 5.0  # under `_MARK` bytes, which two real runs may well have in common
_LONG_COPY_SECONDS = 20.0


class Tail:
    """The bytes of whichever file has this path, each once, from the start of the first.

    cp, rsync and `kubectl logs > FILE` rewrite or replace a log with a longer copy of itself.
    Such a copy is read from where the original was.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: FileIO | None = None
        self._offset = 0
        self._head = self._end = b""  # the first and the latest bytes read
        self._replaced = False  # whether those came from a file that is gone
        self._copied: tuple[int, float] | None = None  # an unfinished copy's size, and since when

    def read(self) -> bytes | str:
        """More bytes, b"" if there are none yet, or "rotated" or "truncated" between two files."""
        if self._file is None:
            self._file = self._open()
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            return self._file.read(_CHUNK) or b""
        # Looked for first: once the writer has moved on, what the old file holds is all of it.
        moved_on = self._moved_on(self._file)
        data = os.pread(self._file.fileno(), _CHUNK, self._offset)
        if self._holds_what_was_read(self._file):
            self._replaced, self._copied = False, None
        elif self._may_be_unfinished_copy(self._file):
            data = b""
        else:
            cause = "rotated" if self._replaced else "truncated"
            self._restart()
            return cause
        if data:
            self._head += data[: _CHUNK - len(self._head)]
            self._end = (self._end + data[-_MARK:])[-_MARK:]
            self._offset += len(data)
        elif moved_on:
            with self._file as old:
                self._replaced = os.fstat(old.fileno()).st_nlink == 0
                self._file = None
            if self._replaced:
                return self.read()
            self._restart()  # the old file lives on under another name, so this is no copy
            return "rotated"
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> FileIO:
        # Opening a named pipe would otherwise wait for its writer.
        return FileIO(self._path, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))

    def _restart(self) -> None:
        self._offset, self._head, self._end = 0, b"", b""
        self._replaced, self._copied = False, None

    def _holds_what_was_read(self, file: FileIO) -> bool:
        """Its size would not tell: a truncated file may have grown past our place again."""
        marks = (self._head[:_MARK], 0), (self._end, self._offset - len(self._end))
        return all(os.pread(file.fileno(), len(mark), at) == mark for mark, at in marks)

    def _may_be_unfinished_copy(self, file: FileIO) -> bool:
        """Whether the file is empty, or repeats the start of what was read and still grows."""
        size, now = os.fstat(file.fileno()).st_size, clock.monotonic()
        if not self._head.startswith(os.pread(file.fileno(), len(self._head), 0)):
            return False
        if size >= self._offset:
            return self._holds_what_was_read(file)  # it may have been finished just now
        if self._copied is None or self._copied[0] != size:
            self._copied = size, now
        patience = _SHORT_COPY_SECONDS if size < _MARK else _LONG_COPY_SECONDS
        return size == 0 or now - self._copied[1] < patience

    def _moved_on(self, file: FileIO) -> bool:
        """logrotate makes the new file before the writer leaves the old one, so wait for bytes."""
        try:
            named = os.stat(self._path)
        except OSError:
            return False
        return named.st_size > 0 and not os.path.samestat(named, os.fstat(file.fileno()))


class Follower:
    """Exports one file, or stdin for "-", from a thread."""

    def __init__(self, path: str, ranks: Ranks) -> None:
        self._path, self._ranks = path, ranks
        self._parser = Parser()
        self._stopping = threading.Event()
        self._busy = threading.Lock()  # held while the ranks are in use
        target = self._read_stdin if path == "-" else self._read_file
        threading.Thread(target=target, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        with self._busy:
            self._ranks.close("finished")

    def _take(self, events: list[Event], *, publish: bool) -> None:
        with self._busy:
            if self._stopping.is_set():
                return
            try:
                self._ranks.take(events, "stdin" if self._path == "-" else self._path)
                if publish:
                    self._ranks.publish()
            except Exception as error:  # noqa: BLE001 - the rest of the log is still worth reading
                self._ranks.fault(f"cannot export some of {self._path}: {error!r}")

    def _read_stdin(self) -> None:
        try:
            while select.select([0], [], []) and (data := os.read(0, _CHUNK)):
                self._take(self._parser.feed(data), publish=True)
        except OSError as error:
            log.warning("trainstat: cannot read stdin: %s", error.strerror)
        self._take(self._parser.close(), publish=True)
        self.stop()

    def _read_file(self) -> None:
        tail, problem, caught_up = Tail(self._path), None, False
        while not self._stopping.is_set():
            try:
                data, problem = tail.read(), None
            except OSError as error:
                if problem != error.strerror:
                    log.warning("trainstat: waiting for %s: %s", self._path, error.strerror)
                data, problem = b"", error.strerror
            if isinstance(data, str):
                # A rotated log goes on in the next file. After a truncation bytes may be missing.
                if data == "truncated":
                    self._take(self._parser.close("the file was truncated"), publish=caught_up)
                self._parser.next_file()
                continue
            # Totals that climb while old lines are read would look like a burst of new events.
            caught_up = caught_up or not data
            self._take(self._parser.feed(data), publish=caught_up)
            if not data:
                self._stopping.wait(_POLL_SECONDS)
        tail.close()
