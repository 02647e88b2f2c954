"""This user's runs on this machine: from their server, or else from their node directory."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from trainstat.cluster.client import Client
from trainstat.model.report import Report
from trainstat.node import directory, network
from trainstat.node.history import History
from trainstat.node.kept import AUDIENCES, Kept
from trainstat.node.locks import has_server
from trainstat.node.reader import Reader
from trainstat.runtime import config


class OwnNode(Client):
    """With no server of ours, whatever has the port may be another user's."""

    def __init__(self, token_file: str | None, ca_cert: str | None) -> None:
        super().__init__(None, token_file, ca_cert)
        self._directory = directory.path_of(network.settle(config.endpoint(token_file=token_file)))
        self._reader = Reader(self._directory, 0, warn=False)
        self._history: History | None = None

    def fetch(self) -> dict[str, Any]:
        history = self._unserved()
        return json.loads(msgspec.json.encode(history.status())) if history else super().fetch()

    def report(self) -> Report:
        history = self._unserved()
        return history.report() if history else super().report()

    def _unserved(self) -> History | None:
        self.name = self.url
        with suppress(OSError):
            directory.check(self._directory)
            if has_server(self._directory):
                self._history = None
                return None
            if self._history is None:
                kept = Kept(self._directory, AUDIENCES[-1]).load()
                self._history = History(messages=True, earlier=kept)
            self._reader.show(self._history.add)
            if self._history.status().runs:
                self.name = f"{self._directory} (no server)"
                return self._history
        return None
