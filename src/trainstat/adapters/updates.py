"""Direct changes to metrics that no stats type carries."""

from typing import Any

from trainstat.model.values import Changes, Key, metric_of


def fold(updates: list[dict[Key, Any]], _: None) -> tuple[Changes, None]:
    changes: dict[Key, Any] = {}
    for update in updates:
        for key, change in update.items():
            kind = metric_of(key).kind
            if kind == "gauge":
                changes[key] = change
            elif change is None:
                continue
            elif kind == "histogram":
                changes.setdefault(key, []).extend(change)
            else:
                changes[key] = changes.get(key, 0) + change
    return changes, None
