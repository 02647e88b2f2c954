"""The HTTP server: connections, TLS and the token. It is given its routes."""

import base64
import gzip
import hmac
import io
import ipaddress
import logging
import selectors
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from time import monotonic

from msgspec.structs import replace
from prometheus_client.exposition import choose_encoder, gzip_accepted

from trainstat.outputs.connection import Plain, Secure
from trainstat.outputs.sharing import Shared
from trainstat.runtime import forks, threads
from trainstat.runtime.config import Endpoint
from trainstat.runtime.descriptors import Descriptor
from trainstat.store.faults import log

HEALTH_PATH = "/healthz"  # needs no token
MAX_CONNECTIONS = 64
IDLE_SECONDS = 10
_GRACE_SECONDS = 0.5  # for a client to send its request, before it may lose its place to another
_POLL_SECONDS = 0.5

# By path: given the `Accept` header, returns a body and its content type. Requests that negotiate
# the same metrics format may share one call.
Routes = Mapping[str, Callable[[str], tuple[bytes, str]]]

_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"  # noqa: E501
_TEXT = "text/plain; charset=utf-8"
_LOCKED = b"""This trainstat server needs its token: its --token-file's text, or TRAINSTAT_TOKEN.

In a browser: reload, and give the token as the password, with any user name.
In a terminal: trainstat status --token-file FILE
From Prometheus or curl: send the header "Authorization: Bearer TOKEN".
"""
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # needs no descriptor


def listen(endpoint: Endpoint) -> Descriptor:
    found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    family, *_, address = found[0]
    both = endpoint.host == "::" and socket.has_dualstack_ipv6()
    with forks.postponed():  # until a child would know to close it
        listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=both)
        return Descriptor(listener.detach())


def _address(listener: Descriptor) -> tuple[str, int]:
    with listener.as_socket() as bound:
        host, port = bound.getsockname()[:2]
    return host, port


def tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # The empty password stops OpenSSL from prompting for one on the job's terminal.
        context.load_cert_chain(endpoint.tls_cert, endpoint.tls_key, password="")
    except OSError as error:
        raise ValueError(
            f"cannot use the TLS certificate {endpoint.tls_cert}: {error}. It needs PEM format "
            "and its unencrypted key, in the same file or as tls_key or TRAINSTAT_TLS_KEY"
        ) from None
    return context


def announce(endpoint: Endpoint, listener: Descriptor) -> None:
    """Say where to look. Logging hides INFO by default, so this line goes to stderr itself."""
    address, port = _address(listener)
    url = endpoint.url(port)
    message = f"trainstat: metrics at {url}/metrics, status page at {url}/"
    if ipaddress.ip_address(address).is_loopback:
        message += " (this machine only; set TRAINSTAT_HOST=0.0.0.0 to open it to others)"
    if log.level <= logging.INFO and sys.stderr:
        with suppress(OSError, ValueError):
            print(message, file=sys.stderr, flush=True)


def port_problem(endpoint: Endpoint, error: OSError) -> str:
    return (
        f"cannot serve {endpoint.url()}: {error.strerror}. If another program, another user or a "
        "trainstat with another TRAINSTAT_DIR has the port, set TRAINSTAT_PORT to a free one, or "
        "push over OTLP with TRAINSTAT_SERVE=off"
    )


def is_private(endpoint: Endpoint, listener: Descriptor) -> bool:
    """Whether only this machine's users, or those who have the token, can read what it serves."""
    return endpoint.token is not None or ipaddress.ip_address(_address(listener)[0]).is_loopback


class HttpServer:
    """A thread per connection. At the limit, a new connection replaces one that has stalled."""

    def __init__(self, listener: Descriptor, endpoint: Endpoint, routes: Routes) -> None:
        self.port = _address(listener)[1]
        self.routes, self.token = routes, endpoint.token
        self.shared = {path: Shared[tuple[bytes, str]]() for path in routes}
        self.connections: dict[Descriptor, float] = {}  # from when each counts as stalled
        self._endpoint = replace(endpoint, port=self.port)
        self._listener, self._tls = listener, tls_context(endpoint)
        self._closed = False
        self._join = threads.start(self._run, "trainstat-http")

    def close(self) -> None:
        self._closed = True
        _shut_down(self._listener)
        self._join(2 * _POLL_SECONDS)

    def _run(self) -> None:
        while not self._closed:
            try:
                if not self._listener.is_ours():  # the job has closed it
                    self._listener.close()
                    self._listener = listen(self._endpoint)
                with _Selector() as selector:
                    selector.register(self._listener.fileno(), selectors.EVENT_READ)
                    waiting = selector.select(_POLL_SECONDS)
                if waiting and not self._closed:
                    self._make_room()
                    self._accept()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                threads.sleep(0.05)
        self._listener.close()

    def _make_room(self) -> None:
        while len(others := self.connections.copy()) >= MAX_CONNECTIONS and not self._closed:
            slowest = min(others, key=others.__getitem__)
            if others[slowest] > monotonic():
                threads.sleep(0.01)
            else:
                self.connections.pop(slowest, None)
                _shut_down(slowest)

    def _accept(self) -> None:
        with self._listener.as_socket() as listener:
            listener.setblocking(False)
            connection = Descriptor(listener._accept()[0])  # type: ignore[attr-defined]
        self.connections[connection] = monotonic() + _GRACE_SECONDS
        try:
            threads.start(lambda: self._answer(connection), "trainstat-answer")
        except RuntimeError:
            self._drop(connection)
            raise

    def _answer(self, connection: Descriptor) -> None:
        try:
            client = connection, IDLE_SECONDS
            stream = Secure(*client, self._tls) if self._tls else Plain(*client)
            _Handler(stream, connection, self)  # type: ignore[arg-type]
        except (OSError, ValueError):
            pass  # the client left, stalled, or speaks another protocol
        finally:
            self._drop(connection)

    def _drop(self, connection: Descriptor) -> None:
        self.connections.pop(connection, None)
        connection.close()


def _shut_down(descriptor: Descriptor) -> None:
    """Wake the thread that waits on a socket. That thread closes it."""
    with suppress(OSError), descriptor.as_socket() as borrowed:
        borrowed.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer  # type: ignore[assignment]
    client_address: Descriptor  # type: ignore[assignment]
    server_version, sys_version = "trainstat", ""

    def setup(self) -> None:
        self.rfile, self.wfile = io.BufferedReader(self.request), self.request

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == HEALTH_PATH:
            self._reply(200, b"ok\n")
        elif not self._authorised():
            self._reply(401, _LOCKED)
        elif path in self.server.routes:
            accept = self.headers.get("Accept", "")
            compress = gzip_accepted(self.headers.get("Accept-Encoding", ""))
            self._allow(IDLE_SECONDS)
            body, content_type = self.server.shared[path].get(
                (choose_encoder(accept)[1], compress), lambda: self._render(path, accept, compress)
            )
            self._allow(4 * _GRACE_SECONDS)
            self._reply(200, body, content_type, compressed=compress)
        else:
            known = ", ".join([HEALTH_PATH, *self.server.routes])
            self._reply(404, f"Not found. Try one of {known}\n".encode())

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: object) -> None:
        """Keep requests out of the job's output."""

    def _allow(self, seconds: float) -> None:
        """Keep this connection's place for so long, even if others are waiting."""
        if self.client_address in self.server.connections:
            self.server.connections[self.client_address] = monotonic() + seconds

    def _render(self, path: str, accept: str, compress: bool) -> tuple[bytes, str]:
        body, content_type = self.server.routes[path](accept)
        return gzip.compress(body, compresslevel=1) if compress else body, content_type

    def _authorised(self) -> bool:
        if self.server.token is None:
            return True
        scheme, _, text = self.headers.get("Authorization", "").partition(" ")
        offered = text.strip().encode()
        if scheme.lower() == "basic":  # a browser's prompt, with the token as the password
            try:
                offered = base64.b64decode(offered).partition(b":")[2]
            except ValueError:
                return False
        return hmac.compare_digest(offered, self.server.token.encode())

    def _reply(
        self, status: int, body: bytes, content_type: str = _TEXT, *, compressed: bool = False
    ) -> None:
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Bearer realm="trainstat"')
            self.send_header("WWW-Authenticate", 'Basic realm="trainstat"')
        if compressed:
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", _PAGE_POLICY)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
