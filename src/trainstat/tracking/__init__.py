"""Timing a training loop."""

from typing import Any


def _tracked_by_0_1(source: Any, registry: Any, name: str, counts: Any) -> Any:
    return registry.track(source, samples=counts.samples, tokens=counts.tokens, name=name)


# Kept for pickles: a loader tracked by release 0.1.0 is rebuilt by a call to one of these names.
Tracked = _TrackedSized = _TrackedIterator = _TrackedSizedIterator = _tracked_by_0_1
