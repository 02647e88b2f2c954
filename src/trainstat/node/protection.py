"""A port that had a token or TLS is not opened without them while the ranks behind it live."""

from trainstat.node import directory, network, signature
from trainstat.node.locks import Lock, is_held
from trainstat.runtime.config import Endpoint
from trainstat.store.faults import Faults


class Protection:
    """What one rank knows of the servers that its node has had."""

    def __init__(self, endpoint: Endpoint, faults: Faults) -> None:
        self._ours, self._faults = signature.of(endpoint), faults
        self._directory = directory.path_of(endpoint)
        self._read = signature.read(self._directory)  # perhaps left from before this rank's time
        self._served_as = ""  # the signature of the latest server that binds this rank
        # One of the ranks that were protected holds this, to tell those that start later.
        self.lock = Lock(self._directory / "protected.lock")

    def look(self) -> None:
        earlier = self._read
        self._read = signature.read(self._directory) or earlier
        witnesses = self._directory / "serve.lock", network.marker(self._directory), self.lock.path
        if self._read != earlier or any(map(is_held, witnesses)):
            self._served_as = self._read
        if problem := signature.downgrade(earlier, self._read):
            self._faults.warn(problem, key="downgrade")
        if signature.protections(self._served_as):
            self.lock.hold()
        else:
            self.lock.release(delete=True)

    def refusal(self) -> str | None:
        """Why this rank must not take the port, if it must not."""
        if not signature.downgrade(self._served_as, self._ours):
            return None
        return (
            f"the server at {self._served_as} has stopped, and this job lacks its token or TLS, so "
            "the port stays closed. Start `trainstat serve` to open it: with the same "
            "--token-file and --tls-cert to keep it protected, or without them"
        )
