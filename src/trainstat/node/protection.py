"""A port that had a token or TLS is not opened without them while the ranks behind it live."""

from pathlib import Path

from trainstat.node import network, signature
from trainstat.node.locks import Lock, is_held


class Protection:
    """What one rank knows of the servers that its node has had."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read = signature.read(directory)  # perhaps left by a server from before our time
        self.served_as = ""  # the signature of the latest server that binds us
        # One of the ranks that were protected holds this, to tell those that start later.
        self.lock = Lock(directory / "protected.lock")

    def look(self) -> str | None:
        """Returns a warning if another server has come, and has less protection."""
        earlier, current = self._read, signature.read(self._directory)
        self._read = current or earlier
        witnesses = self._directory / "serve.lock", network.marker(self._directory), self.lock.path
        if current and (current != earlier or any(map(is_held, witnesses))):
            self.served_as = current
        if signature.protections(self.served_as):
            self.lock.hold()
        else:
            self.lock.release(delete=True)
        return signature.downgrade(earlier, self._read)

    def refusal(self, ours: str) -> str | None:
        """Why a server with our signature must not take the port, if it must not."""
        if not signature.downgrade(self.served_as, ours):
            return None
        return (
            f"the server at {self.served_as} has stopped, and this job lacks its token or TLS, so "
            "the port stays closed. Start `trainstat serve` to open it: with the same "
            "--token-file and --tls-cert to keep it protected, or without them"
        )
