"""A client's connection as a stream, with TLS if need be.

It is not an `ssl.SSLSocket`, which would own the descriptor and which gevent replaces.
"""

import io
import ssl
from typing import Any

from trainstat.runtime.descriptors import Descriptor

_CHUNK = 2**16


class Plain(io.RawIOBase):
    """Raises OSError once the job has closed the descriptor, or the client has stalled."""

    def __init__(self, descriptor: Descriptor, timeout: float) -> None:
        self._descriptor, self._timeout = descriptor, timeout

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._descriptor.as_socket() as client:
            client.settimeout(self._timeout)
            return client.recv_into(buffer)

    def write(self, data: Any) -> int:
        with self._descriptor.as_socket() as client:
            client.settimeout(self._timeout)
            client.sendall(data)
        return len(data)


class Secure(io.RawIOBase):
    """The server's side of TLS. The first read does the handshake."""

    def __init__(self, plain: Plain, context: ssl.SSLContext) -> None:
        self._plain = plain
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                data = self._tls.read(len(buffer))
            except ssl.SSLWantReadError:
                pass
            else:
                buffer[: len(data)] = data
                return len(data)
            finally:
                self._send()  # the handshake's next step, or an alert
            if not (received := self._plain.read(_CHUNK)):
                return 0
            self._incoming.write(received)

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[self._tls.write(rest[:_CHUNK]) :]
            self._send()
        return len(data)

    def _send(self) -> None:
        if self._outgoing.pending:
            self._plain.write(self._outgoing.read())
