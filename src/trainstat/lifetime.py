"""The life of a started exporter: its outputs, from their start to their last run."""

import os
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any

from trainstat.model.ending import Ending, State
from trainstat.outputs.reporter import Reporter
from trainstat.outputs.subjects import Subject
from trainstat.runtime import account, config, process, roster
from trainstat.runtime.config import Endpoint
from trainstat.store.store import Store
from trainstat.store.worker import Ticket, Worker

if TYPE_CHECKING:
    from trainstat.node.alone import LoneServer
    from trainstat.node.publisher import Publisher

CLOSE_SECONDS = 2.0  # the most that `close`, or the end of the program, waits for its outputs
_SECONDS_PER_RANK = 0.1

running: dict[Store, "Lifetime"] = {}  # a lifetime runs for as long as it is in here
process.in_forked_child(running.clear)
before_clearing: list[Callable[[Store, Ending], None]] = []  # told of a store's last moment


class Lifetime:
    def __init__(
        self,
        store: Store,
        arguments: dict[str, Any],
        subject: Subject,
        predecessor: "Lifetime | None" = None,
    ) -> None:
        """Check the settings, and start the outputs that they ask for."""
        # Imported here to keep `import trainstat` quick. OpenTelemetry loads only if used.
        from trainstat.outputs import http, otlp_config

        settings = {**arguments}
        names = config.run_and_rank(settings.pop("run", None), settings.pop("rank", None))
        mode = config.serve_mode(settings.pop("serve", None))
        target = otlp_config.target(settings.pop("otlp_endpoint", None))
        endpoint = config.endpoint(**settings)
        http.tls_context(endpoint)  # a bad certificate raises now, not in the server

        self.store, self.arguments = store, arguments
        self.port: int | None = None
        self._reporter = reporter = Reporter(store, *names, subject)
        self._workers: list[Worker] = []
        self._publisher: Publisher | None = None
        self._server: LoneServer | None = None
        if target:
            from trainstat.outputs.otlp_ranks import Follower, RankPusher

            self._workers.append(pusher := RankPusher(reporter, target))
        if predecessor and predecessor.is_running:  # only now that the settings are known good
            named = any(arguments.get(n) is not None for n in ("run", "rank", "otlp_endpoint"))
            predecessor._withdraw(endpoint, renamed=named)
        if mode != "off":
            self._serve(endpoint, in_thread=mode == "thread")
        elif not target:
            store.faults.warn("serving is off and no OTLP endpoint is set: nothing is exported")
        if not self._publisher and (private := roster.for_summary(subject.launch, endpoint)):
            self._publish(private)
        if target and self._publisher:
            self._publisher.listener = pusher.follow
        elif target:
            self._workers.append(Follower(reporter, pusher))
        for worker in self._workers:
            worker.start()
        running[store] = self

    @property
    def is_running(self) -> bool:
        return running.get(self.store) is self

    def flush(self, timeout: float) -> bool:
        deadline = monotonic() + timeout
        self.store.refresh()
        self.store.watchers.poll(patience=min(timeout / 2, 1.0))
        self._reporter.subject.refresh()
        tickets = [worker.request() for worker in self._workers]
        delivered = all(ticket.wait(deadline) for ticket in tickets)
        if self._publisher:
            self._publisher.wait_until_watched(deadline)
        return delivered

    def note_abrupt_exit(self, outcome: Ending) -> None:
        if self._publisher:
            self._publisher.exit_now(account.conclude(outcome))

    def _serve(self, endpoint: Endpoint, *, in_thread: bool) -> None:
        """Join the node's endpoint, or where there can be none, serve this rank alone."""
        if endpoint.port and os.name == "posix":
            from trainstat.node import network
            from trainstat.node.starter import ServerStarter

            self._publish(endpoint := network.settle(endpoint))
            self._workers.append(ServerStarter(self._reporter, endpoint, in_thread))
            self.port = endpoint.port
        else:
            from trainstat.node.alone import LoneServer

            if server := LoneServer.open(endpoint, self._reporter):
                self._server, self.port = server, server.port

    def _publish(self, endpoint: Endpoint) -> None:
        from trainstat.node.publisher import Publisher

        self._publisher = Publisher(self._reporter, endpoint)
        self._workers.append(self._publisher)

    def _end(self, how: Ending | State, *, exiting: bool) -> dict[Worker, Ticket]:
        del running[self.store]
        self.store.refresh(final=True)
        self.store.watchers.poll(patience=CLOSE_SECONDS / 4)
        if not exiting:
            self._reporter.subject.process = None
        ending = how if isinstance(how, Ending) else Ending(how, "unknown")
        self._reporter.end(ending)
        for listener in before_clearing:
            listener(self.store, ending)
        self.store.clear()
        return self._stop()

    def _withdraw(self, successor: Endpoint, *, renamed: bool) -> None:
        """Make way for the program's own exporter: this rank vanishes, and its totals stay."""
        deadline = monotonic() + CLOSE_SECONDS
        del running[self.store]
        self._reporter.withdraw(renamed=renamed)
        for ticket in self._stop().values():
            ticket.wait(deadline)
        self._reporter.subject.leave()
        if self._publisher:
            self._publisher.wait_for_port(successor, deadline)

    def _stop(self) -> dict[Worker, Ticket]:
        """Ask the outputs for their last run."""
        tickets = {worker: worker.request(last=True) for worker in self._workers}
        if self._server:
            self._server.close()
        return tickets


def end_each(endings: Iterable[tuple[Lifetime, Ending | State]], *, exiting: bool = False) -> None:
    """End several within one deadline. `exiting` says that the process ends too."""
    deadline, tickets = monotonic() + CLOSE_SECONDS, dict[Worker, Ticket]()
    publishers = []
    for lifetime, how in endings:
        if lifetime.is_running:
            publishers.append(lifetime._publisher)
            tickets |= lifetime._end(how, exiting=exiting)
    # `run` may end hundreds of ranks parsed from a log, and each has a last file to write.
    patience = _SECONDS_PER_RANK * (len(publishers) - 1)
    for worker, ticket in tickets.items():
        ticket.wait(deadline + patience if worker in publishers else deadline)


def end_all(how: Ending | State, *, exiting: bool = False) -> None:
    end_each([(lifetime, how) for lifetime in [*running.values()]], exiting=exiting)
