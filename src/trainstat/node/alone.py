"""A rank that serves itself from a thread, with no node directory."""

from contextlib import suppress
from queue import Empty

from trainstat.model.status import Status
from trainstat.node.history import History
from trainstat.outputs import http
from trainstat.outputs.reporter import Reporter
from trainstat.outputs.routes import routes
from trainstat.runtime import threads
from trainstat.runtime.config import Endpoint
from trainstat.runtime.descriptors import Descriptor

_LOOK_SECONDS = 2.0


class LoneServer:
    def __init__(self, listener: Descriptor, endpoint: Endpoint, reporter: Reporter) -> None:
        self._reporter = reporter
        self._history = History(messages=http.is_private(endpoint, listener))
        self._looking = threads.Lock()
        self._closing: threads.SimpleQueue[None] = threads.SimpleQueue()
        self._http = http.HttpServer(listener, endpoint, routes(reporter.series, self._status))
        self.port = self._http.port
        with suppress(RuntimeError):  # out of threads: the history then grows with each request
            threads.start(self._keep_looking, "trainstat-history")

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
        self._closing.put(None)
        self._http.close()

    def _status(self) -> Status:
        self._look()
        return self._history.status()

    def _look(self) -> None:
        with self._looking:
            snapshot = self._reporter.snapshot()
            self._history.add([snapshot] if snapshot else [])

    def _keep_looking(self) -> None:
        while True:
            with suppress(Empty):
                return self._closing.get(timeout=_LOOK_SECONDS)
            try:
                self._look()
            except Exception as error:  # noqa: BLE001
                message = f"cannot keep the history: {error!r}"
                self._reporter.faults.report("internal", message, key="history")
