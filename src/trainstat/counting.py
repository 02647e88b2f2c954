"""Kept for pickles: a loader tracked by release 0.1.0 names this class."""

from typing import Any


class Counts:
    """The `samples` and `tokens` arguments that `track` was given."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.samples, self.tokens = state["_samples"], state["_tokens"]
