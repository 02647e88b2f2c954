"""Pushing how a rank ended, where it could not say so itself, or did not know."""

from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trainstat import catalog
from trainstat.lifetime import CLOSE_SECONDS
from trainstat.model.ending import Ending
from trainstat.model.identity import Process
from trainstat.model.snapshot import Series, Snapshot
from trainstat.outputs import otlp_handover
from trainstat.runtime import procfs
from trainstat.store.faults import Faults

if TYPE_CHECKING:
    from trainstat.outputs.otlp_ranks import GaugePusher


class PushedEnds:
    def __init__(self, roster_path: str, facts: Callable[[list[Snapshot]], list[Series]]) -> None:
        self._path, self._facts = roster_path, facts
        self._notes: dict[Process | None, otlp_handover.Handover] = {}
        self._pushers: dict[str, GaugePusher] = {}  # by URL

    def look(self, snapshots: Iterable[Snapshot]) -> None:
        # A process that lives may be in its own last push, and has yet to leave its last note.
        ended = [s for s in snapshots if s.ending and s.process and _is_gone(s.process)]
        self._notes |= {note.process: note for note in otlp_handover.take(self._path)}
        for snapshot in ended:
            note = self._notes.get(snapshot.process)
            if note and _gist(note.pushed) != _gist(snapshot.ending):
                self._notes[snapshot.process] = replace(note, pushed=snapshot.ending)
                self._push(snapshot, note)

    def finish(self) -> None:
        deadline = monotonic() + CLOSE_SECONDS
        for ticket in [pusher.request(last=True) for pusher in [*self._pushers.values()]]:
            ticket.wait(deadline)

    def _push(self, snapshot: Snapshot, note: otlp_handover.Handover) -> None:
        from trainstat.outputs.otlp_ranks import GaugePusher

        if not (pusher := self._pushers.get(note.target.url)):
            pusher = self._pushers[note.target.url] = GaugePusher(note.target, Faults())
            pusher.start()
        # No totals: the rank may have pushed later ones, and only it knew its increases.
        facts = (each for each in self._facts([snapshot]) if each[0] is not catalog.FINDING)
        gauges = [each for each in (*snapshot.series(), *facts) if each[0].kind == "gauge"]
        earlier = replace(snapshot, ending=note.pushed).series()
        wrong = [each for each in earlier if each[0] is catalog.RANK_EXIT_INFO]
        pusher.add(snapshot, note.resource, gauges, [each for each in wrong if each not in gauges])


def _gist(ending: Ending | None) -> tuple[str, str, str] | None:
    return (ending.state, ending.reason, ending.detail) if ending else None


def _is_gone(process: Process) -> bool:
    try:
        fields = procfs.stat(process.pid)
        return fields[procfs.STATE] == b"Z" or int(fields[procfs.STARTED]) != process.started
    except (OSError, IndexError):
        return True
