"""The shorthand in which the panels' expressions are written.

- `$pool_hits_total` is `trainstat_pool_hits_total` under the dashboard's namespace, run, rank and
  name filters. `{rank=~".*"}` or `{name=~".*"}` after it lifts that filter.
- A rank that is both scraped and pushed has each series twice, so `$metric`, or a function of its
  range such as `rate($metric[])`, gives the highest copy. `$$metric` keeps every copy.
- A run is a name in a namespace, so `by (run` and `on (run` go by both. The label may be absent.
- `[]` is `[$__rate_interval]`.
"""

import re

from trainstat.catalog import METRICS

_METRIC = r"\$(?P<raw>\$)?(?P<metric>[a-z]+_\w+|finding)(?:\{(?P<matchers>.*?)\})?"
_TERM = re.compile(
    rf"(?P<function>\w+\((?=\$\w+(?:\{{[^}}]*\}})?\[))?{_METRIC}"
    r"(?(function)(?P<range>\[.*?\](?: @ end\(\))?\)))"
)


def expand(expr):
    expr = re.sub(r"\b(by|on) \(run\b", r"\1 (namespace, run", _TERM.sub(_term, expr))
    return expr.replace("[]", "[$__rate_interval]")


def _term(match):
    name = f"trainstat_{match['metric']}"
    metric = METRICS.get(name) or METRICS[re.sub(r"_(bucket|count|sum)$", "", name)]
    labels = ["run", "rank", *metric.labels]
    own = match["matchers"].split(", ") if match["matchers"] else []
    lifted = {f'{label}=~".*"': label for label in ("rank", "name")}
    matchers = [
        f'{label}=~"${label}"'
        for label in ("namespace", "run", "rank", "name")
        if label in ("namespace", *labels) and label not in map(lifted.get, own)
    ]
    matchers += [matcher for matcher in own if matcher not in lifted]
    term = f"{match['function'] or ''}{name}{{{', '.join(matchers)}}}{match['range'] or ''}"
    if match["raw"]:
        return term
    if name.endswith("_bucket"):  # a bound is "5.0" when scraped and "5" when pushed
        term = f'label_replace({term}, "le", "$1", "le", "(.+)[.]0")'
        labels.append("le")
    return f"max by ({', '.join(labels)}) ({term})"
