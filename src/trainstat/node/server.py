"""The node's server: every snapshot in the directory, on one port."""

import socket
import threading
import time
from contextlib import suppress
from io import FileIO

from trainstat.node import directory
from trainstat.node.locks import Lock, is_at, is_held, take_port_lock
from trainstat.node.reader import Reader
from trainstat.outputs import http
from trainstat.outputs.routes import routes
from trainstat.runtime.config import DEFAULT_LINGER, Endpoint

TICK_SECONDS = 0.5
_HANDOVER_SECONDS = 5.0
_RETURN_SECONDS = 3.0  # in which live ranks come back to a directory that someone deleted


def describe(endpoint: Endpoint) -> str:
    """The settings that decide who can reach the server. It keeps them in `port.lock`."""
    return f"{endpoint.url()} {'with' if endpoint.token else 'without'} a token"


def take_port(endpoint: Endpoint) -> tuple[socket.socket, FileIO] | None:
    """Take the port and its lock. None if a server of this directory has them; else OSError."""
    if (lock := take_port_lock(directory.path_of(endpoint))) is None:
        return None
    try:
        listener = http.listen(endpoint)
    except OSError:
        lock.close()
        raise
    _sign(lock, endpoint)
    return listener, lock


def _sign(lock: FileIO, endpoint: Endpoint) -> None:
    with suppress(OSError):  # a full disk is no reason not to serve
        lock.truncate(0)
        lock.write(describe(endpoint).encode())


class NodeServer:
    """Serves from the moment it is made. `run` looks after the directory and returns at the end.

    Without `operator`, the lock of `trainstat serve`, it is a stand-in: it leaves when no rank is
    live or lingering, or when an operator's server wants the port.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        listener: socket.socket,
        lock: FileIO,
        operator: Lock | None = None,
    ) -> None:
        self._endpoint, self._lock, self._operator = endpoint, lock, operator
        self._directory = directory.path_of(endpoint)
        # A stand-in also serves other jobs, which did not ask for its first rank's linger time.
        linger = endpoint.linger if operator else None
        self._reader = Reader(self._directory, DEFAULT_LINGER if linger is None else linger)
        self._http = http.HttpServer(listener, endpoint, routes(self._reader.series))
        self._stay_until = 0.0
        self._stopping = threading.Event()

    @classmethod
    def for_operator(cls, endpoint: Endpoint) -> "NodeServer":
        """Take the port, from a stand-in if need be, or raise OSError with the reason."""
        path = directory.path_of(endpoint)
        directory.prepare(path)
        operator = Lock(path / "serve.lock")
        if not operator.hold():
            raise OSError(f"another `trainstat serve` already serves port {endpoint.port}")
        problem = f"the trainstat server on port {endpoint.port} does not respond; is it stopped?"
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while time.monotonic() < deadline:
            try:
                if taken := take_port(endpoint):
                    http.announce(endpoint, taken[0])
                    return cls(endpoint, *taken, operator)
            except OSError as error:
                problem = http.port_problem(endpoint, error)
                deadline = min(deadline, time.monotonic() + 2 * TICK_SECONDS)
            time.sleep(0.05)
        operator.release(delete=True)
        raise OSError(problem)

    def run(self) -> None:
        try:
            while not self._stopping.wait(TICK_SECONDS) and self._wanted():
                pass
        finally:
            self._leave()

    def stop(self) -> None:
        self._stopping.set()

    def _wanted(self) -> bool:
        with suppress(OSError):
            self._keep_locks()
        anyone = self._reader.sweep()
        if self._operator:
            return True
        if is_held(self._directory / "serve.lock"):
            return False
        return anyone or time.monotonic() < self._stay_until

    def _keep_locks(self) -> None:
        directory.prepare(self._directory)
        if self._operator:
            self._operator.hold()
        if not is_at(self._lock, self._directory / "port.lock"):
            self._stay_until = time.monotonic() + _RETURN_SECONDS
            if lock := take_port_lock(self._directory):
                self._lock.close()
                self._lock = lock
                _sign(lock, self._endpoint)

    def _leave(self) -> None:
        self._http.close()  # first, so that whoever gets the lock next finds the port free
        with suppress(OSError):
            if is_at(self._lock, self._directory / "port.lock"):
                (self._directory / "port.lock").unlink()
        self._lock.close()
        with suppress(OSError):
            if self._operator:
                self._operator.release(delete=True)
            self._directory.rmdir()  # only if empty
