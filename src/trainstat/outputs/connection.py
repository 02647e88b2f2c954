"""A client's connection as a stream, with TLS if need be.

It is not an `ssl.SSLSocket`, which would own the descriptor and which gevent replaces.
"""

import io
import ssl
from contextlib import suppress
from typing import Any, cast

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


class Secure(Plain):
    """The server's side of TLS. The first read does the handshake."""

    def __init__(self, descriptor: Descriptor, timeout: float, context: ssl.SSLContext) -> None:
        super().__init__(descriptor, timeout)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                with suppress(ssl.SSLWantReadError):
                    return cast(int, self._tls.read(len(buffer), buffer))
            finally:
                super().write(self._outgoing.read())  # the handshake's next step, or an alert
            if not (count := super().readinto(buffer)):
                return 0
            self._incoming.write(buffer[:count])

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[self._tls.write(rest[:_CHUNK]) :]
            super().write(self._outgoing.read())
        return len(data)
