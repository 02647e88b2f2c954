"""Series as prometheus_client metric families, and as the text of a scrape."""

from collections.abc import Iterable

from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.samples import Sample

from trainstat.catalog import METRICS, Metric
from trainstat.model.snapshot import Series
from trainstat.model.values import Histogram

_BOUNDS = {metric: [*map(str, metric.buckets), "+Inf"] for metric in METRICS.values()}


def _family(metric: Metric) -> Family:
    return Family(metric.name.removesuffix("_total"), metric.help, metric.kind)


def descriptions() -> list[Family]:
    return [_family(metric) for metric in METRICS.values()]


def families(series: Iterable[Series]) -> list[Family]:
    """The families that have a series, in the catalogue's order."""
    found = {metric: _family(metric) for metric in METRICS.values()}
    for metric, labels, value in series:
        samples = found[metric].samples
        if isinstance(value, Histogram):
            for bound, count in zip(_BOUNDS[metric], value.counts, strict=True):
                samples.append(Sample(f"{metric.name}_bucket", {**labels, "le": bound}, count))
            samples.append(Sample(f"{metric.name}_count", labels, value.counts[-1]))
            samples.append(Sample(f"{metric.name}_sum", labels, value.sum))
        else:
            samples.append(Sample(metric.name, labels, value))
    return [family for family in found.values() if family.samples]


class _Collected(list[Family]):
    def collect(self) -> Iterable[Family]:
        return self


def render(series: Iterable[Series], accept: str) -> tuple[bytes, str]:
    """A scrape's body and content type, in the format that the `Accept` header asks for."""
    encode, content_type = choose_encoder(accept)
    return encode(_Collected(families(series))), content_type
