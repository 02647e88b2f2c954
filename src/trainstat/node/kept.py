"""The last few runs, kept in the node directory for the next server and for `trainstat status`.

Each is a file in the format of a record. Its name says who could read it when it was served, so
that no later server shows it to more people.
"""

from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import msgspec

from trainstat.model import report
from trainstat.model.report import Part, Report
from trainstat.node import directory
from trainstat.node.history import History
from trainstat.runtime import clock

AUDIENCES = ("anyone", "local", "token")  # the widest first
MAX_RUNS, MAX_BYTES, MAX_SECONDS = 10, 32 * 2**20, 7 * 86400.0


class Kept:
    def __init__(self, node_directory: Path, audience: str) -> None:
        self.node, self._folder, self._audience = node_directory, node_directory / "runs", audience
        self._saved: dict[str, Hashable] = {}  # by id: what the run was like then
        self._live: set[str] = set()

    def load(self) -> list[tuple[Part, bool]]:
        """The earliest first, each with whether it may be shown."""
        found, allowed = {}, AUDIENCES[: AUDIENCES.index(self._audience) + 1]
        for path in reversed(self._files()[0]):
            with suppress(OSError, ValueError), open(path, "rb", opener=directory.private) as file:
                for part in report.decode(file.read(MAX_BYTES) or b"").parts:
                    for rank in part.run.ranks[:1]:  # a server and `run` may both have kept it
                        key = part.run.name, rank.rank, rank.started or part.run.id
                        found[key] = part, path.name.split(".")[1] in allowed
        return sorted(found.values(), key=lambda each: each[0].run.started)

    def save(self, history: History) -> list[Part]:
        """Write the runs that have changed, and return those. A full disk only loses them."""
        versions = history.versions()
        for gone in self._live - versions.keys():  # it took another name
            with suppress(OSError):
                self._path(gone).unlink()
        changed = {id for id, version in versions.items() if self._saved.get(id) != version}
        self._saved, self._live = versions, self._live & versions.keys()
        parts = [p for p in history.report().parts if p.run.id in changed] if changed else []
        for part in parts:
            (self._live.add if part.run.state == "running" else self._live.discard)(part.run.id)
            with suppress(OSError):
                self._write(part)
        for path in self._files()[1] if parts else ():
            with suppress(OSError):
                path.unlink()
        return parts

    def _path(self, id: str) -> Path:
        return self._folder / f"{id}.{self._audience}{report.SUFFIX}"

    def _write(self, part: Part) -> None:
        directory.check(self.node)
        self._folder.mkdir(0o700, exist_ok=True)
        data = msgspec.json.encode(Report(report.VERSION, clock.wall(), (part,)))
        directory.write_whole(self._path(part.run.id), data)

    def _files(self) -> tuple[list[Path], list[Path]]:
        """Those to keep, the latest first, and those that are too old or too many."""
        keep, drop, size = list[Path](), list[Path](), 0
        with suppress(OSError):
            directory.check(self.node)
            files = [(path.lstat(), path) for path in self._folder.glob(f"*.*{report.SUFFIX}")]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                size += status.st_size
                is_old = clock.wall() - status.st_mtime > MAX_SECONDS
                (drop if is_old or size > MAX_BYTES or len(keep) == MAX_RUNS else keep).append(path)
        return keep, drop
