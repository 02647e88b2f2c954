"""What is pushed: a live rank's snapshots, and the last gauges of ranks that are gone."""

from time import monotonic

from msgspec.structs import replace
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from trainstat.diagnosis.work import STRETCH_SECONDS
from trainstat.model.ending import Ending
from trainstat.model.snapshot import Series, Snapshot
from trainstat.outputs import otlp_handover
from trainstat.outputs.fact_series import OwnFacts
from trainstat.outputs.otlp import Pusher
from trainstat.outputs.otlp_config import Target
from trainstat.outputs.otlp_ledger import Ledger
from trainstat.outputs.otlp_message import GONE, Encoder
from trainstat.outputs.otlp_transport import NotDelivered
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import clock, lulls
from trainstat.store.faults import Faults
from trainstat.store.worker import Worker


class RankPusher(Pusher):
    """Pushes a rank's snapshots. What a failed push does not bring, the next does."""

    def __init__(self, reporter: Reporter, target: Target) -> None:
        super().__init__(target, reporter.faults)
        self._reporter, self._encoder, self._facts = reporter, Encoder(), OwnFacts()
        self._ledger = Ledger.of(reporter.store, target.url) if target.delta else None
        self._follow_at = 0.0

    def start(self) -> None:
        self._hand_over(None)
        super().start()

    def follow(self, snapshot: Snapshot) -> None:
        """Keep the rank's history between pushes, which may be minutes apart."""
        if snapshot.ending is None and monotonic() >= self._follow_at:
            self._follow_at = monotonic() + STRETCH_SECONDS
            self._facts.add(snapshot)

    def try_once(self, *, last: bool) -> None:
        if self._ledger:
            self._ledger.repeat(self.deliver)
        snapshot = self._reporter.snapshot()
        if snapshot is None or (snapshot.ending and not last):
            return
        shown = snapshot
        if snapshot.ending and snapshot.ending.reason == "unknown" and self._hand_over(None):
            shown = replace(snapshot, state="running", ending=None)  # its status is about to tell
        series = self._facts.series(shown)
        if self._ledger:
            with self._ledger.lock:
                if self._reporter.is_over and not last:
                    return  # or the totals would seem to fall after the last push
                batch = self._ledger.enter(snapshot, series, self._encoder)
            self._ledger.send(batch, self.deliver)
        else:
            self.deliver(self._encoder.encode(snapshot, series))
        if shown.ending and not self._reporter.is_withdrawn:
            self._hand_over(shown.ending)

    def outlook(self, failure: NotDelivered) -> str:
        if failure.arrived and self._ledger:
            return "Their increases are lost"
        return "The next push that arrives brings all totals"

    def _hand_over(self, pushed: Ending | None) -> bool:
        """Whether `trainstat run` will push how this process ends, if that is news."""
        launch, process = self._reporter.subject.launch, self._reporter.subject.process
        if not (launch and process):
            return False
        note = otlp_handover.Handover(process, self._target, self._encoder.resource, pushed)
        return otlp_handover.leave(launch.id, note)


class GaugePusher(Pusher):
    """Pushes gauges for ranks that are gone, until they are delivered or refused."""

    def __init__(self, target: Target, faults: Faults) -> None:
        super().__init__(target, faults)
        self._due: dict[object, ExportMetricsServiceRequest] = {}

    def add(
        self, snapshot: Snapshot, resource: dict[str, str], gauges: list[Series], gone: list[Series]
    ) -> None:
        encoder, marks = Encoder(resource), [(metric, labels, GONE) for metric, labels, _ in gone]
        now = replace(snapshot, heartbeat=clock.wall())  # later than any of the rank's own points
        self._due[object()] = encoder.encode(now, [*gauges, *marks])
        self.request()

    def try_once(self, *, last: bool) -> None:
        if not (due := {**self._due}):
            return
        ranks = [rank for request in due.values() for rank in request.resource_metrics]
        is_over = True
        try:
            self.deliver(ExportMetricsServiceRequest(resource_metrics=ranks))
        except NotDelivered as failure:
            is_over = not failure.retry
            raise
        finally:
            for key in due if is_over else ():
                self._due.pop(key, None)

    def outlook(self, failure: NotDelivered) -> str:
        return "A rank that has ended may still show as running there"


class Follower(Worker):
    """Takes the snapshots for a pusher to follow, where no publisher takes any."""

    interval, gives_way = STRETCH_SECONDS + 0.1 + lulls.PATIENCE, True

    def __init__(self, reporter: Reporter, pusher: RankPusher) -> None:
        super().__init__("facts", reporter.faults)
        self._reporter, self._pusher = reporter, pusher

    def job(self) -> bool:
        if self._reporter.ending is None and (snapshot := self._reporter.snapshot()):
            self._pusher.follow(snapshot)
        return True
