"""`start`, and the handle that it returns."""

import os
import sys
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from trainstat.model.snapshot import State
from trainstat.outputs.reporter import Reporter
from trainstat.registry import Registry, store_of
from trainstat.runtime import config, forks, process, threads
from trainstat.runtime.config import PathLike
from trainstat.store.store import Store
from trainstat.store.worker import Worker

if TYPE_CHECKING:
    from trainstat.outputs.http import HttpServer

CLOSE_SECONDS = 2.0  # the most that `close`, or the end of the program, waits for its outputs

_running: dict[Store, "Exporter"] = {}
_starting = threads.RLock()
_exit_hook_pid: int | None = None


class Exporter:
    """A running exporter, as returned by `start`. It closes by itself when the program ends."""

    def __init__(self, reporter: Reporter | None = None) -> None:
        self._reporter = reporter  # None when disabled or closed
        self._workers: list[Worker] = []
        self._server: HttpServer | None = None
        self._port: int | None = None
        self._arguments: dict[str, object] = {}
        # A retry runs inside `except`. Only the id, since a traceback keeps its tensors alive.
        self._handled_at_start = id(sys.exc_info()[1])

    @classmethod
    def _open(cls, store: Store, arguments: dict[str, Any]) -> "Exporter":
        """Check the settings, and start the outputs that they ask for."""
        # Imported here to keep `import trainstat` quick. OpenTelemetry loads only if used.
        from trainstat.outputs import http, otlp_config
        from trainstat.outputs.routes import routes

        settings = {**arguments}
        names = config.run_and_rank(settings.pop("run"), settings.pop("rank"))
        mode = config.serve_mode(settings.pop("serve"))
        target = otlp_config.target(settings.pop("otlp_endpoint"))
        endpoint = config.endpoint(**settings)
        http.tls_context(endpoint)  # a bad certificate raises now, not in the server

        self = cls(reporter := Reporter(store, *names))
        self._arguments = arguments
        if target:
            from trainstat.outputs.otlp import Pusher

            self._workers.append(Pusher(reporter, target))
        if mode == "off":
            if not target:
                store.faults.warn("serving is off and no OTLP endpoint is set: nothing is exported")
        elif endpoint.port and os.name == "posix":
            from trainstat.node import network
            from trainstat.node.publisher import Publisher
            from trainstat.node.starter import ServerStarter

            endpoint = network.settle(endpoint)
            self._workers.append(Publisher(reporter, endpoint))
            self._workers.append(ServerStarter(reporter, endpoint, mode == "thread"))
            self._port = endpoint.port
        elif server := http.serve_alone(endpoint, routes(reporter.series), store.faults):
            self._server, self._port = server, server.port
        for worker in self._workers:
            worker.start()
        return self

    @property
    def port(self) -> int | None:
        """The port of `/metrics`, or None if this exporter has none."""
        return self._port

    def flush(self, timeout: float = 5.0) -> bool:
        """Publish and push all that was recorded. Return whether that succeeded in time."""
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
        deadline = monotonic() + timeout
        if (reporter := self._reporter) is None:
            return True
        reporter.store.watchers.poll(patience=min(timeout / 2, 1.0))
        tickets = [worker.request() for worker in self._workers]
        return all(ticket.wait(deadline) for ticket in tickets)

    def close(self) -> None:
        """Deliver the last values, stop, and empty the registry for a later `start`.

        The rank ends as finished, or as died if an exception is in flight.
        """
        error = sys.exc_info()[1]
        self.__exit__(None, None if id(error) == self._handled_at_start else error, None)

    def __enter__(self) -> "Exporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_all([self], "died" if process.is_failure(error) else "finished")


def close_all(exporters: Iterable[Exporter], state: State) -> None:
    """Close several exporters within one deadline."""
    deadline = monotonic() + CLOSE_SECONDS
    tickets = []
    for exporter in exporters:
        reporter, exporter._reporter = exporter._reporter, None
        if reporter is None:
            continue
        del _running[reporter.store]
        reporter.store.watchers.poll(patience=CLOSE_SECONDS / 4)
        reporter.end(state)
        reporter.store.clear()
        tickets += [worker.request(last=True) for worker in exporter._workers]
        if exporter._server:
            exporter._server.close()
    for ticket in tickets:
        ticket.wait(deadline)


def start(
    registry: Registry | None = None,
    *,
    run: str | None = None,
    rank: int | str | None = None,
    port: int | None = None,
    host: str | None = None,
    otlp_endpoint: str | None = None,
    serve: Literal["process", "thread", "off"] | None = None,
    directory: PathLike | None = None,
    linger: float | None = None,
    token_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> Exporter:
    """Export a registry at `/metrics`, and over OTLP when an endpoint is configured.

    Call it the same way on every rank. A setting left as None comes from its `TRAINSTAT_*`
    variable or its default. A bad setting raises ValueError here; no later fault raises at all.
    Until it is closed, calling this again returns the same exporter.
    """
    arguments = {
        "run": run,
        "rank": rank,
        "port": port,
        "host": host,
        "otlp_endpoint": otlp_endpoint,
        "serve": serve,
        "directory": directory,
        "linger": linger,
        "token_file": token_file,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
    }
    store = store_of(registry)
    if config.disabled():
        return Exporter()
    # A child that was forked in the middle of our imports would hang on them, or get half a module.
    with _starting, forks.postponed(10):
        if store not in _running:
            _running[store] = Exporter._open(store, arguments)
            _close_at_exit()
        first = _running[store]._arguments
        if changed := [n for n, value in arguments.items() if value not in (None, first[n])]:
            store.faults.warn(
                f"already started, so start() ignored {', '.join(changed)}; "
                "close() the exporter first to change settings"
            )
        return _running[store]


def _close_at_exit() -> None:
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        process.at_exit(
            lambda failed: close_all([*_running.values()], "died" if failed else "finished")
        )


def _forget_in_child() -> None:
    global _starting
    _starting = threads.RLock()
    while _running:
        _running.popitem()[1]._reporter = None


process.in_forked_child(_forget_in_child)
