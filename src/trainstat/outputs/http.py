"""The HTTP server: connections, TLS and the token. It is given its routes."""

import base64
import gzip
import hmac
import ipaddress
import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from prometheus_client.exposition import gzip_accepted

from trainstat.runtime import descriptors, threads
from trainstat.runtime.config import Endpoint
from trainstat.store.faults import Faults, log

MAX_CONNECTIONS = 64
IDLE_SECONDS = 10

# By path: given the `Accept` header, returns a body and its content type.
Routes = Mapping[str, Callable[[str], tuple[bytes, str]]]

_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"  # noqa: E501
_TEXT = "text/plain; charset=utf-8"


def listen(endpoint: Endpoint) -> socket.socket:
    found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    family, *_, address = found[0]
    both = endpoint.host == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=both)
    return descriptors.not_inherited(listener)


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


def announce(endpoint: Endpoint, listener: socket.socket) -> None:
    """Say where to look. Logging hides INFO by default, so this line goes to stderr itself."""
    address, port = listener.getsockname()[:2]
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


def serve_alone(endpoint: Endpoint, routes: Routes, faults: Faults) -> "HttpServer | None":
    """Serve one rank from a thread of its own process, with no node directory."""
    try:
        listener = listen(endpoint)
    except OSError as error:
        faults.report("serve", port_problem(endpoint, error))
        return None
    announce(endpoint, listener)
    return HttpServer(listener, endpoint, routes)


class HttpServer:
    """A thread per connection. At the limit, a new connection replaces the oldest idle one."""

    def __init__(self, listener: socket.socket, endpoint: Endpoint, routes: Routes) -> None:
        self.port: int = listener.getsockname()[1]
        self.routes, self.token = routes, endpoint.token
        self.connections: dict[socket.socket, bool] = {}  # oldest first: has it sent its request?
        self._listener, self._tls = listener, tls_context(endpoint)
        self._closed = False
        listener.settimeout(1)  # for the systems where `shutdown` does not wake `accept`
        threading.Thread(target=self._accept, name="trainstat-http", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        threads.block_sigpipe()
        while not self._closed:
            try:
                self._admit(self._listener.accept()[0])
            except TimeoutError:
                pass
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.01)

    def _admit(self, connection: socket.socket) -> None:
        if len(others := self.connections.copy()) >= MAX_CONNECTIONS:
            idlest = min(others, key=others.__getitem__)
            self.connections.pop(idlest, None)
            with suppress(OSError):
                socket.socket.shutdown(idlest, socket.SHUT_RDWR)  # beneath TLS, which is in use
        if self._tls:  # the handshake happens on the connection's own thread
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        self.connections[descriptors.not_inherited(connection)] = False
        threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        try:
            _Handler(connection, ("", 0), self)  # type: ignore[arg-type]
        except (OSError, ValueError):
            pass  # the client left, stalled, or speaks another protocol
        finally:
            self.connections.pop(connection, None)
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer  # type: ignore[assignment]
    server_version, sys_version = "trainstat", ""
    timeout = IDLE_SECONDS

    def do_GET(self) -> None:
        if self.connection in self.server.connections:
            self.server.connections[self.connection] = True
        path = self.path.partition("?")[0]
        if path == "/healthz":
            self._reply(200, b"ok\n")
        elif not self._authorised():
            self._reply(401, b"This endpoint needs its token.\n")
        elif route := self.server.routes.get(path):
            self._reply(200, *route(self._header("Accept")))
        else:
            known = ", ".join(["/healthz", *self.server.routes])
            self._reply(404, f"Not found. Try one of {known}\n".encode())

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: object) -> None:
        """Keep requests out of the job's output."""

    def _header(self, name: str) -> str:
        return self.headers.get(name, "")

    def _authorised(self) -> bool:
        if self.server.token is None:
            return True
        scheme, _, text = self._header("Authorization").partition(" ")
        offered = text.strip().encode()
        if scheme.lower() == "basic":  # a browser's prompt, with the token as the password
            try:
                offered = base64.b64decode(offered).partition(b":")[2]
            except ValueError:
                return False
        return hmac.compare_digest(offered, self.server.token.encode())

    def _reply(self, status: int, body: bytes, content_type: str = _TEXT) -> None:
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Bearer realm="trainstat"')
            self.send_header("WWW-Authenticate", 'Basic realm="trainstat"')
        if gzip_accepted(self._header("Accept-Encoding")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", _PAGE_POLICY)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
