"""A record: a directory with one file for each `trainstat run`, which holds its latest report."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from queue import Empty

import msgspec

from trainstat.cluster.merge import Answer
from trainstat.diagnosis import words
from trainstat.model import report
from trainstat.model.report import Report
from trainstat.runtime import clock, threads
from trainstat.store.faults import log

WRITE_SECONDS = 5.0
STALE_SECONDS = 30.0  # after which a file says nothing of what its live ranks do now
MAX_RUNS = 20  # in a file: the latest
_SUFFIX = ".report.json"


class Recorder:
    """Only its own thread touches the directory, which may be slow, full or gone."""

    def __init__(self, directory: str, host: str, make: Callable[[], Report]) -> None:
        self._directory, self._make = Path(os.path.abspath(directory)), make
        self._name = f"{host.replace(os.sep, '_')[:64]}-{os.urandom(6).hex()}{_SUFFIX}"
        self._has_warned = False
        self._last_steps: threads.SimpleQueue[Callable[[], object]] = threads.SimpleQueue()
        self._join = threads.start(self._run, "trainstat-record")

    def finish(self, then: Callable[[Path], object], seconds: float) -> None:
        """Write once more, and call `then`. It waits for no longer than so many seconds."""
        self._last_steps.put(lambda: then(self._directory))
        self._join(seconds)

    def _run(self) -> None:
        last_step = None
        while last_step is None:
            self._try(self._write)
            try:
                last_step = self._last_steps.get(timeout=WRITE_SECONDS)
            except Empty:
                continue
        self._try(self._write)
        self._try(last_step)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # noqa: BLE001 (the next try may work)
            if not self._has_warned:
                self._has_warned = True
                log.warning("trainstat: cannot keep the record in %s: %s", self._directory, error)

    def _write(self) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        made = self._make()
        parts = sorted(made.parts, key=lambda part: part.run.started)[-MAX_RUNS:]
        if parts:
            new = self._directory / f".{self._name}.new"
            with open(new, "wb", opener=_private) as file:
                file.write(msgspec.json.encode(msgspec.structs.replace(made, parts=tuple(parts))))
            new.replace(self._directory / self._name)


def read(directory: Path) -> list[Answer]:
    try:
        files = sorted(path for path in directory.iterdir() if path.name.endswith(_SUFFIX))
    except OSError as error:
        return [Answer(str(directory), problem=f"cannot read {directory}: {error.strerror}")]
    if not files:
        return [Answer(str(directory), problem=f"{directory} holds no record yet")]
    ahead = _ahead_of(directory)
    return [_answer(path, ahead) for path in files]


def _answer(path: Path, ahead: float) -> Answer:
    try:
        with open(path, "rb") as file:
            made, found = os.fstat(file.fileno()).st_mtime + ahead, report.decode(file.read())
    except (OSError, ValueError) as error:
        return Answer(str(path), problem=f"cannot read {path}: {getattr(error, 'strerror', error)}")
    age, is_live = clock.wall() - made, any(part.run.state == "running" for part in found.parts)
    stale = f"{path} was last written {words.duration(age)} ago, with ranks still running"
    return Answer(str(path), found, made, stale if is_live and age > STALE_SECONDS else None)


def _ahead_of(directory: Path) -> float:
    """How far our clock is ahead of the file system's, which dates every machine's writes."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            return clock.wall() - os.fstat(probe.fileno()).st_mtime
    except OSError:  # read-only, as an archive may be
        return 0.0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
