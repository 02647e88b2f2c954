"""`start`, and the handle that it returns."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from trainstat import catalog
from trainstat.model.ending import Ending, State
from trainstat.outputs.reporter import Reporter
from trainstat.outputs.subjects import StartedProcess, Subject
from trainstat.registry import Registry, store_of
from trainstat.runtime import account, config, exits, forks, process, roster, threads
from trainstat.runtime.config import Endpoint, PathLike
from trainstat.store.faults import log
from trainstat.store.store import DEFAULT, RANK, Store
from trainstat.store.worker import Ticket, Worker

if TYPE_CHECKING:
    from trainstat.node.alone import LoneServer
    from trainstat.node.publisher import Publisher

CLOSE_SECONDS = 2.0  # the most that `close`, or the end of the program, waits for its outputs
_SECONDS_PER_RANK = 0.1

_running: dict[Store, "Exporter"] = {}
_starting = threads.RLock()
_automatic: "Exporter | None" = None
_may_start_automatically = True
_on_start: list[Callable[[Store], object]] = []


class Exporter:
    """A running exporter, as returned by `start`. It closes by itself when the program ends."""

    _publisher: "Publisher | None" = None  # a default, since a pickle of release 0.1.0 has none

    def __init__(self, reporter: Reporter | None = None) -> None:
        self._reporter = reporter  # None when disabled or closed
        self._workers: list[Worker] = []
        self._server: LoneServer | None = None
        self._port: int | None = None
        self._arguments: dict[str, object] = {}
        # An exception that is being handled at `start`, as in a retry, is no failure of this run.
        # It is marked and not kept, since its traceback keeps tensors alive.
        self._mark = os.urandom(8)
        if reporter and (handled := sys.exc_info()[1]) is not None:
            vars(handled).setdefault("_trainstat_handled", []).append(self._mark)

    @classmethod
    def _open(cls, store: Store, arguments: dict[str, Any], subject: Subject) -> "Exporter":
        """Check the settings, and start the outputs that they ask for."""
        # Imported here to keep `import trainstat` quick. OpenTelemetry loads only if used.
        from trainstat.outputs import http, otlp_config

        settings = {**arguments}
        names = config.run_and_rank(settings.pop("run", None), settings.pop("rank", None))
        mode = config.serve_mode(settings.pop("serve", None))
        target = otlp_config.target(settings.pop("otlp_endpoint", None))
        endpoint = config.endpoint(**settings)
        http.tls_context(endpoint)  # a bad certificate raises now, not in the server

        self = cls(reporter := Reporter(store, *names, subject))
        self._arguments = arguments
        if target:
            from trainstat.outputs.otlp import Pusher

            self._workers.append(Pusher(reporter, target))
        if _automatic:  # only now that the settings are known to be good
            named = any(arguments.get(n) is not None for n in ("run", "rank", "otlp_endpoint"))
            _automatic._withdraw(endpoint, renamed=named)
        if mode == "off":
            if not target:
                store.faults.warn("serving is off and no OTLP endpoint is set: nothing is exported")
        else:
            self._serve(reporter, endpoint, in_thread=mode == "thread")
        if not self._publisher and (private := roster.for_summary(subject.launch, endpoint)):
            from trainstat.node.publisher import Publisher

            self._publisher = Publisher(reporter, private)
            self._workers.append(self._publisher)
        for worker in self._workers:
            worker.start()
        _running[store] = self
        return self

    def _serve(self, reporter: Reporter, endpoint: Endpoint, *, in_thread: bool) -> None:
        """Join the node's endpoint, or where there can be none, serve this rank alone."""
        if endpoint.port and os.name == "posix":
            from trainstat.node import network
            from trainstat.node.publisher import Publisher
            from trainstat.node.starter import ServerStarter

            endpoint = network.settle(endpoint)
            self._publisher = Publisher(reporter, endpoint)
            self._workers += [self._publisher, ServerStarter(reporter, endpoint, in_thread)]
            self._port = endpoint.port
        else:
            from trainstat.node.alone import LoneServer

            if server := LoneServer.open(endpoint, reporter):
                self._server, self._port = server, server.port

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
        reporter.store.refresh()
        reporter.store.watchers.poll(patience=min(timeout / 2, 1.0))
        reporter.subject.refresh()
        tickets = [worker.request() for worker in self._workers]
        delivered = all(ticket.wait(deadline) for ticket in tickets)
        if self._publisher:
            self._publisher.wait_until_watched(deadline)
        return delivered

    def close(self) -> None:
        """Deliver the last values, stop, and empty the registry for a later `start`.

        The rank ends as finished, or as died if an exception is in flight.
        """
        error = sys.exc_info()[1]
        is_old = error is not None and self._mark in vars(error).get("_trainstat_handled", ())
        self.__exit__(None, None if is_old else error, None)

    def __enter__(self) -> "Exporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and (outcome := exits.outcome()):  # closed by an exit handler
            close_all([self], account.conclude(outcome), exiting=True)
        else:
            close_all([self], account.conclude(account.of_error(error)))

    def _stop(self) -> dict[Worker, Ticket]:
        """Ask the outputs for their last run."""
        tickets = {worker: worker.request(last=True) for worker in self._workers}
        if self._server:
            self._server.close()
        return tickets

    def _withdraw(self, successor: Endpoint, *, renamed: bool) -> None:
        """Make way for the program's own exporter: this rank vanishes, and its totals stay."""
        global _automatic
        _automatic = None
        reporter, self._reporter = self._reporter, None
        if reporter is None:
            return
        deadline = monotonic() + CLOSE_SECONDS
        del _running[reporter.store]
        reporter.withdraw(renamed=renamed)
        for ticket in self._stop().values():
            ticket.wait(deadline)
        reporter.subject.leave()
        if self._publisher:
            self._publisher.wait_for_port(successor, deadline)


def close_all(exporters: Iterable[Exporter], how: Ending | State, *, exiting: bool = False) -> None:
    close_each([(exporter, how) for exporter in exporters], exiting=exiting)


def close_each(endings: list[tuple[Exporter, Ending | State]], *, exiting: bool = False) -> None:
    """Close several exporters within one deadline. `exiting` says that the process ends too."""
    deadline = monotonic() + CLOSE_SECONDS
    # `run` may close hundreds of ranks parsed from a log, and each has a last file to write.
    patience = _SECONDS_PER_RANK * (len(endings) - 1)
    publishers = {exporter._publisher for exporter, _ in endings}
    tickets: dict[Worker, Ticket] = {}
    for exporter, how in endings:
        reporter, exporter._reporter = exporter._reporter, None
        if reporter is None:
            continue
        del _running[reporter.store]
        reporter.store.refresh()
        reporter.store.watchers.poll(patience=CLOSE_SECONDS / 4)
        if not exiting:
            reporter.subject.process = None
        reporter.end(how if isinstance(how, Ending) else Ending(how, "unknown"))
        reporter.store.clear()
        tickets |= exporter._stop()
    for worker, ticket in tickets.items():
        ticket.wait(deadline + patience if worker in publishers else deadline)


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
    global _may_start_automatically
    # A child that was forked in the middle of our imports would hang on them, or get half a module.
    with _starting, forks.postponed(10):
        _may_start_automatically = False
        if (running := _running.get(store)) and running is not _automatic:
            first = running._arguments
            if changed := [n for n, value in arguments.items() if value not in (None, first[n])]:
                store.faults.warn(
                    f"already started, so start() ignored {', '.join(changed)}; "
                    "close() the exporter first to change settings"
                )
            return running
        exporter = _start_here(store, arguments)
        callbacks = [*_on_start]
    for callback in callbacks:
        _call(callback, store)
    return exporter


def start_automatically() -> None:
    """Export the default registry, quietly, until the program calls `start`. This never raises.

    Only a process's first call counts, and none after a `start`.
    """
    global _automatic, _may_start_automatically
    if not _may_start_automatically:
        return
    with _starting, forks.postponed(10):
        if not _may_start_automatically:
            return
        _may_start_automatically = False
        level = log.level
        log.setLevel(max(level, logging.WARNING))  # no start-up line
        try:
            if not config.disabled():
                _automatic = _start_here(DEFAULT, {})
        except Exception as error:  # noqa: BLE001
            DEFAULT.faults.warn(f"this process is not exported: {error}")
        finally:
            log.setLevel(level)


def on_start(callback: Callable[[Store], object]) -> None:
    """Call `callback` with the store of each exporter that the program has started or starts."""
    with _starting:
        _on_start.append(callback)
        stores = [store for store, exporter in _running.items() if exporter is not _automatic]
    for store in stores:
        _call(callback, store)


def is_started(store: Store) -> bool:
    """Whether the program has a running exporter of its own for `store`."""
    return _running.get(store, _automatic) is not _automatic


def start_for(subject: Subject, store: Store, arguments: dict[str, Any]) -> Exporter:
    """Export a rank that is not this process. The caller must close it."""
    if config.disabled():
        return Exporter()
    with _starting:
        return Exporter._open(store, arguments, subject)


def _start_here(store: Store, arguments: dict[str, Any]) -> Exporter:
    if not _running:
        account.forget()  # what befell an earlier run in this process
    sharing = config.ranks_per_sample()
    exporter = Exporter._open(store, arguments, StartedProcess(store))
    if sharing and catalog.RANKS_PER_SAMPLE not in store.channel("update", RANK).read():
        store.update(RANK, {catalog.RANKS_PER_SAMPLE: sharing})
    exits.at_exit(_close_at_exit, _note_abrupt_exit)
    return exporter


def _call(callback: Callable[[Store], object], store: Store) -> None:
    try:
        callback(store)
    except Exception as error:  # noqa: BLE001
        store.faults.report("internal", f"a callback of start() failed: {error!r}")


def _close_at_exit(outcome: Ending) -> None:
    close_all([*_running.values()], account.conclude(outcome), exiting=True)


def _note_abrupt_exit(outcome: Ending) -> None:
    for exporter in [*_running.values()]:
        if exporter._publisher:
            exporter._publisher.exit_now(account.conclude(outcome))


def _forget_in_child() -> None:
    global _starting, _automatic, _may_start_automatically
    _starting, _automatic, _may_start_automatically = threads.RLock(), None, True
    while _running:
        _running.popitem()[1]._reporter = None


process.in_forked_child(_forget_in_child)
