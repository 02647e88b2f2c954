"""What goes wrong in the background is counted every time, logged once and never raised."""

import logging
from collections.abc import Hashable

from trainstat import catalog
from trainstat.adapters import ADAPTERS
from trainstat.store.channel import Channel

log = logging.getLogger("trainstat")

_MAX_WARNINGS = 100


class Faults:
    def __init__(self) -> None:
        self._counts = {kind: Channel(ADAPTERS["update"]) for kind in catalog.ERROR_KINDS}
        self._logged: dict[Hashable, object] = {}

    def count(self, kind: str) -> None:
        self._counts[kind].add({catalog.ERRORS: 1})

    def warn(self, message: str, key: Hashable = None) -> None:
        """Log `message`, unless one with the same key (by default, the same text) was logged."""
        first = object()
        logged = self._logged
        if len(logged) < _MAX_WARNINGS and logged.setdefault(key or message, first) is first:
            log.warning("trainstat: %s", message)

    def report(self, kind: str, message: str, key: Hashable = None) -> None:
        self.count(kind)
        self.warn(message, key)

    def totals(self) -> dict[str, int]:
        return {kind: counts.read().get(catalog.ERRORS, 0) for kind, counts in self._counts.items()}
