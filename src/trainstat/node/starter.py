"""Every rank keeps checking that the node has a server, and starts one if it has none."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress

from trainstat.node import daemon, directory, network, signature, vigil
from trainstat.node.alone import LoneServer
from trainstat.node.locks import has_server, is_held, take_port_lock
from trainstat.node.protection import Protection
from trainstat.node.server import TICK_SECONDS, NodeServer, take_port
from trainstat.outputs import http
from trainstat.outputs.reporter import Reporter
from trainstat.runtime import threads
from trainstat.runtime.config import DEFAULT_HOST, Endpoint
from trainstat.runtime.descriptors import Descriptor
from trainstat.store.worker import Worker

# For a moment, a server that is leaving or whose directory was deleted looks like another program.
_REFUSALS_BEFORE_WARNING = 4
# A server that ends as it starts may only have been killed, so a thread is the last resort.
_FALSE_STARTS_BEFORE_THREAD = 3
# While all is well, a rank looks only at the port's lock, and checks the rest less often.
_GLANCE_SECONDS, _CHECK_SECONDS = 1.0, 5.0


class ServerStarter(Worker):
    interval = TICK_SECONDS

    def __init__(self, reporter: Reporter, endpoint: Endpoint, in_thread: bool) -> None:
        super().__init__("serve", reporter.faults)
        self._reporter, self._in_thread = reporter, in_thread
        self._endpoint, self._directory = endpoint, directory.path_of(endpoint)
        self._launched: Descriptor | None = None
        self._false_starts = 0  # in a row
        self._own: tuple[NodeServer, Callable[[float], bool]] | None = None  # with its `join`
        self._alone: LoneServer | None = None
        self._announce = True
        self._refusals, self._problem = 0, ""
        self._protection = Protection(endpoint, self.faults)
        self._check_due = 0.0

    def start(self) -> None:
        self._attempt(self.job)  # so that the port accepts connections when `start` returns
        self._announce = False
        super().start()

    def job(self) -> bool:
        if time.monotonic() < self._check_due and has_server(self._directory):
            return True
        self.interval, self._check_due = TICK_SECONDS, 0.0
        self._check_launch()
        if self._own and not self._own[1](0):
            return True
        try:
            directory.prepare(self._directory)
            self._protection.look()
            if self._alone and not self._can_share():
                return True
            self._stop_serving_alone()
            is_free = not (is_held(self._directory / "serve.lock") or has_server(self._directory))
            if is_free and (refusal := self._protection.refusal()):
                return self._refused(refusal)
            if is_free and (taken := take_port(self._endpoint)):
                self._serve(*taken)
                self._protection.look()
            elif network.served_elsewhere(self._directory):
                return self._refused(
                    f"nothing serves {self._endpoint.url()} here: a server in another container's "
                    f"network has {self._directory}, and shows this rank there. Give each "
                    "container its own TRAINSTAT_DIR"
                )
            elif self._wants_other_settings() and vigil.ask_to_leave(self._directory):
                return False
            else:
                self._compare_settings()
                self.interval, self._check_due = _GLANCE_SECONDS, time.monotonic() + _CHECK_SECONDS
        except OSError as error:
            if error.filename or not error.errno:  # the directory, which the publisher reports
                return self._serve_alone()
            return self._refused(http.port_problem(self._endpoint, error))
        self._refusals = 0
        return True

    def finish(self) -> None:
        if self._refusals:  # a job too short to have been warned
            self.faults.warn(self._problem, key="serve")
        self._stop_serving_alone()
        if self._own:
            server, join = self._own
            server.stop()
            join(-1)
        if self._launched:
            self._launched.close()
        with suppress(OSError):
            self._protection.lock.release(delete=True)

    def _refused(self, problem: str) -> bool:
        self._refusals, self._problem = self._refusals + 1, problem
        if self._refusals >= _REFUSALS_BEFORE_WARNING:
            self.faults.report("serve", problem, key="serve")
        return False

    def _serve(self, listener: Descriptor, lock: Descriptor | None) -> None:
        if self._announce:
            http.announce(self._endpoint, listener)
        if lock and not signature.read(self._directory) and not any(self._directory.glob("*.json")):
            # The disk is full and no rank got a snapshot in, so the node's server would show none.
            lock.close()
            lock = None
        if lock is None:
            self._alone = LoneServer(listener, self._endpoint, self._reporter)
            return
        if not self._in_thread and daemon.can_launch():
            try:
                self._launched = daemon.launch(self._endpoint, listener, lock)
            except (OSError, UnicodeError) as error:
                self._fall_back(str(error))
            else:
                listener.close()
                lock.close()
                return
        server = NodeServer(self._endpoint, listener, lock)
        self._own = server, threads.start(server.run, "trainstat-node")

    def _serve_alone(self) -> bool:
        """Without a directory, serve this rank from a thread, unless another has the port."""
        if refusal := self._protection.refusal():
            return self._refused(refusal)
        if self._alone is None:
            with suppress(OSError):
                self._serve(http.listen(self._endpoint), None)
        return self._alone is not None

    def _can_share(self) -> bool:
        """Whether the directory takes data again, or an operator's server wants the port."""
        if is_held(self._directory / "serve.lock"):
            return True
        if (lock := take_port_lock(self._directory)) is None:
            return False
        with closing(lock):
            return signature.write(lock, self._endpoint)

    def _stop_serving_alone(self) -> None:
        if self._alone:
            self._alone.close()
            self._alone = None

    def _check_launch(self) -> None:
        if self._launched is None:
            return
        try:
            runs = os.read(self._launched.fileno(), 1)
            self._false_starts = 0 if runs else self._false_starts + 1
            if self._false_starts >= _FALSE_STARTS_BEFORE_THREAD:
                self._fall_back("it ended at once")
        except BlockingIOError:
            return
        except OSError:
            pass  # the job has closed the pipe, which says nothing about the server
        self._launched.close()
        self._launched = None

    def _fall_back(self, cause: str) -> None:
        self._in_thread = True
        self.faults.warn(f"cannot start a server process ({cause}), so a thread serves instead")

    def _wants_other_settings(self) -> bool:
        """Or may, since a signature does not say which token or certificate a server has."""
        ours = signature.of(self._endpoint)
        return bool(signature.protections(ours)) or signature.read(self._directory) != ours

    def _compare_settings(self) -> None:
        """Tell a rank that asked for an address, TLS or a token that it is not getting them."""
        ours, theirs = self._endpoint, signature.read(self._directory)
        asked = ours.host != DEFAULT_HOST or ours.token or ours.tls_cert
        if asked and theirs and theirs != signature.of(ours):
            self.faults.warn(
                f"this node is already served at {theirs}, not {signature.of(ours)}. Give "
                "every job on a port the same settings, or choose another TRAINSTAT_PORT",
                key="settings",
            )
