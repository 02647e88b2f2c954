"""Every rank keeps checking that the node has a server, and starts one if it has none."""

import socket
import threading
from contextlib import suppress
from io import FileIO

from trainstat.node import daemon, directory
from trainstat.node.locks import is_held
from trainstat.node.server import TICK_SECONDS, NodeServer, describe, take_port
from trainstat.outputs import http
from trainstat.runtime.config import DEFAULT_HOST, Endpoint
from trainstat.store.faults import Faults
from trainstat.store.worker import Worker

# For a moment, a server that is leaving or whose directory was deleted looks like another program.
_REFUSALS_BEFORE_WARNING = 4


class ServerStarter(Worker):
    interval = TICK_SECONDS

    def __init__(self, endpoint: Endpoint, faults: Faults, in_thread: bool) -> None:
        super().__init__("serve", faults)
        self._endpoint, self._directory = endpoint, directory.path_of(endpoint)
        self._in_thread = in_thread or not daemon.can_launch()
        self._launched: FileIO | None = None
        self._own: tuple[NodeServer, threading.Thread] | None = None
        self._announce = True
        self._refusals, self._problem = 0, ""

    def start(self) -> None:
        self._attempt(self.job)  # so that the port accepts connections when `start` returns
        self._announce = False
        super().start()

    def job(self) -> bool:
        self._check_launch()
        try:
            directory.prepare(self._directory)
        except OSError:
            return False  # the publisher reports it
        try:
            if not is_held(self._directory / "serve.lock") and (taken := take_port(self._endpoint)):
                self._serve(*taken)
            else:
                self._compare_settings()
        except OSError as error:
            if error.filename:  # the directory again, not the port
                return False
            self._refusals += 1
            self._problem = http.port_problem(self._endpoint, error)
            if self._refusals >= _REFUSALS_BEFORE_WARNING:
                self.faults.report("serve", self._problem, key="serve")
            return False
        self._refusals = 0
        return True

    def finish(self) -> None:
        if self._refusals:  # a job too short to have been warned
            self.faults.warn(self._problem, key="serve")
        if self._own:
            server, thread = self._own
            server.stop()
            thread.join()
        if self._launched:
            self._launched.close()

    def _serve(self, listener: socket.socket, lock: FileIO) -> None:
        if self._announce:
            http.announce(self._endpoint, listener)
        if not self._in_thread:
            try:
                self._launched = daemon.launch(self._endpoint, listener, lock)
            except (OSError, UnicodeError) as error:
                self._fall_back(str(error))
            else:
                listener.close()
                lock.close()
                return
        server = NodeServer(self._endpoint, listener, lock)
        self._own = server, threading.Thread(target=server.run, name="trainstat-node", daemon=True)
        self._own[1].start()

    def _check_launch(self) -> None:
        answer: bytes | None = self._launched.read(1) if self._launched else None
        if self._launched and answer is not None:
            self._launched.close()
            self._launched = None
            if not answer:
                self._fall_back("it ended at once")

    def _fall_back(self, cause: str) -> None:
        self._in_thread = True
        self.faults.warn(f"cannot start a server process ({cause}), so a thread serves instead")

    def _compare_settings(self) -> None:
        """Tell a rank that asked for an address, TLS or a token that it is not getting them."""
        ours = self._endpoint
        if ours.host != DEFAULT_HOST or ours.token or ours.tls_cert:
            with suppress(OSError):
                theirs = (self._directory / "port.lock").read_text(errors="replace")
                if theirs and theirs != describe(ours):
                    self.faults.warn(
                        f"this node is already served at {theirs}, not {describe(ours)}. Give "
                        "every job on a port the same settings, or choose another TRAINSTAT_PORT",
                        key="settings",
                    )
