"""trainstat's metrics inside an application's own prometheus_client registry."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trainstat.outputs.reporter import Reporter
from trainstat.registry import Registry, store_of
from trainstat.runtime import config

if TYPE_CHECKING:
    from prometheus_client import Metric

    from trainstat.outputs.fact_series import OwnFacts


class Collector:
    """Use as `prometheus_client.REGISTRY.register(trainstat.Collector())`, without `start`."""

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        run: str | None = None,
        rank: int | str | None = None,
    ) -> None:
        self._reporter = Reporter(store_of(registry), *config.run_and_rank(run, rank))
        self._disabled = config.disabled()
        self._facts: OwnFacts | None = None

    def describe(self) -> Iterable["Metric"]:
        # Without this, registering would collect, and so fix the rank before a launcher sets it.
        from trainstat.outputs.prometheus import descriptions

        return descriptions()

    def collect(self) -> Iterable["Metric"]:
        from trainstat.outputs.fact_series import OwnFacts
        from trainstat.outputs.prometheus import families

        self._reporter.store.refresh()
        snapshot = None if self._disabled else self._reporter.snapshot()
        self._facts = self._facts or OwnFacts()
        return families(self._facts.series(snapshot)) if snapshot else []
