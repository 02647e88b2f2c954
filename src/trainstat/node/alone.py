"""A rank that serves itself from a thread, with no node directory."""

from trainstat.model.report import Report
from trainstat.model.snapshot import Series, Snapshot
from trainstat.model.status import Status
from trainstat.node.history import History
from trainstat.outputs import http
from trainstat.outputs.reporter import Reporter
from trainstat.outputs.routes import routes
from trainstat.runtime import threads
from trainstat.runtime.config import Endpoint
from trainstat.runtime.descriptors import Descriptor
from trainstat.store.worker import Worker


class LoneServer(Worker):
    """Its job is to keep the history between requests."""

    interval = 2.0

    def __init__(self, listener: Descriptor, endpoint: Endpoint, reporter: Reporter) -> None:
        super().__init__("history", reporter.faults)
        self._reporter = reporter
        self._history = History(messages=http.is_private(endpoint, listener))
        self._looking = threads.Lock()
        own = routes(self._series, self._status, self._report)
        self._http = http.HttpServer(listener, endpoint, own)
        self.port = self._http.port
        self.start()

    @classmethod
    def open(cls, endpoint: Endpoint, reporter: Reporter) -> "LoneServer | None":
        try:
            listener = http.listen(endpoint)
        except OSError as error:
            reporter.faults.report("serve", http.port_problem(endpoint, error))
            return None
        http.announce(endpoint, listener)
        return cls(listener, endpoint, reporter)

    def close(self) -> None:
        self.request(last=True)
        self._http.close()

    def _status(self) -> Status:
        self.job()
        return self._history.status()

    def _report(self) -> Report:
        self.job()
        return self._history.report()

    def _series(self) -> list[Series]:
        found = self._look()
        return [*found[0].series(), *self._history.series(found)] if found else []

    def job(self) -> bool:
        self._look()
        return True

    def _look(self) -> list[Snapshot]:
        with self._looking:
            snapshot = self._reporter.snapshot()
            self._history.add(found := [snapshot] if snapshot else [])
        return found
