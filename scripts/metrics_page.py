"""Writes docs/metrics.md from the catalogue. Run it with `make generate`."""

from pathlib import Path

from trainstat import catalog

PAGE = Path(__file__).parents[1] / "docs" / "metrics.md"

INTRODUCTION = """\
# Metrics

<!-- Generated from src/trainstat/catalog.py by `make generate`. -->

Names, labels and values are the same by scrape and by OTLP. Every series has the labels `run` and
`rank`, and `name` unless its row lists others. Ratios are fractions.

What was not measured is absent, never 0: a ratio with a zero denominator, a value that is not
finite, a zero in `ProfilingStats`, pool memory until it is first above 0, and the GC gauges while
`total_tensors` is 0.

Counters never fall while their process lives. When any of a pool's own three counts falls, the
pool counts as cleared and the exported counters go on from where they were. Graph and alert on
their rates: `trainstat_pool_hit_ratio` covers the pool's whole life, so it hides a recent spike.
"""

SECTIONS = {
    "pool": "Memory pool",
    "gc": "Tensor collection",
    "optimization": "Graph optimisation",
    "freeze": "Graph freezing",
    "compile": "Compilation",
    "training": "Training loop and profiling",
    "rank": "The process, and its facts",
    "finding": "Findings",
    "exporter": "The exporter's health",
}


def row(metric: catalog.Metric) -> str:
    text = metric.help
    if metric.buckets:
        text += f" Buckets: {', '.join(f'{bound:g}' for bound in metric.buckets)}."
    if metric.labels != ("name",):
        text += f" Labels: {', '.join(f'`{label}`' for label in metric.labels) or 'no others'}."
    return f"| `{metric.name}` | {metric.kind} | {text} |"


def render() -> str:
    rows: dict[str, list[str]] = {prefix: [] for prefix in SECTIONS}
    for metric in catalog.METRICS.values():
        rows[metric.name.split("_")[1]].append(row(metric))
    lines = [INTRODUCTION]
    for prefix, title in SECTIONS.items():
        lines += [
            f"## {title}\n",
            "| Metric | Type | Meaning |",
            "|---|---|---|",
            *rows[prefix],
            "",
        ]
    lines += ["| `kind` | Meaning |", "|---|---|"]
    lines += [f"| `{kind}` | {text} |" for kind, text in catalog.ERROR_KINDS.items()]
    lines += [
        f"| `{kind}` | {text} The node's server reports it, without `run` and `rank`. |"
        for kind, text in catalog.SERVER_ERROR_KINDS.items()
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
