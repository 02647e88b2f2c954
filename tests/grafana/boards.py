"""The shipped dashboards as data, and their queries as Grafana would send them."""

import json
import re
from collections import defaultdict

from tests.support import ROOT

FILES = sorted((ROOT / "grafana/dashboards").glob("*.json"))
BOARDS = {file.stem: json.loads(file.read_text()) for file in FILES}
PANELS = {
    f"{uid.removeprefix('trainstat-')} {panel['type']}: {panel['title']}": panel
    for uid, board in BOARDS.items()
    for item in board["panels"]
    for panel in (item["panels"] if item["type"] == "row" else [item])
}
_VARIABLES = {"namespace": "", "rank": ".*", "name": ".*", "__range": "10m"}


def interpolate(expression, *, interval, **variables):
    """`interval` is the data source's scrape interval, in seconds."""
    variables |= {"__interval": f"{interval}s", "__interval_ms": str(1000 * interval)}
    variables["__rate_interval"] = f"{4 * interval}s"
    return re.sub(r"\$([a-z_]+)", lambda match: (_VARIABLES | variables)[match[1]], expression)


def ask(server, target, now, *, interval, **variables):
    """The series that a panel's query gives for the ten minutes up to `now`."""
    query = interpolate(target["expr"], interval=interval, **variables)
    if target.get("instant"):
        return server.api("query", query=query, time=now)["result"]
    return server.api("query_range", query=query, start=now - 600, end=now, step=interval)["result"]


def offered(server, variable, **variables):
    """The values that a dashboard's variable lists."""
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    match = {"match[]": interpolate(selector, interval=15, **variables)}
    return set(server.api(f"label/{label}/values", **match))


def _last(series):
    # Rounded, because Prometheus adds series up in no fixed order.
    return round(float((series.get("value") or series["values"][-1])[1]), 8)


def _legend(target, series):
    template = target["legendFormat"].replace("{{", "{").replace("}}", "}")
    return template.format_map(defaultdict(str, series["metric"])).strip()


def shown(panel, results):
    """What a panel shows at the end of the range, given the results of its queries.

    A table is a list of rows by heading; other panels give a value for each legend.
    """
    if panel["type"] != "table":
        return {
            _legend(target, each): _last(each)
            for target, series in zip(panel["targets"], results, strict=True)
            for each in series
        }
    rows = []
    for target, series in zip(panel["targets"], results, strict=True):
        column = f"Value #{target['refId']}" if len(results) > 1 else "Value"
        for each in series:
            labels = each["metric"]
            same = [row for row in rows if all(row.get(k, v) == v for k, v in labels.items())]
            if not same:
                rows.append({})
            for row in same or [rows[-1]]:
                row.update(labels, **{column: _last(each)})
    headings = panel["transformations"][-1]["options"]["renameByName"]
    return sorted(({headings[k]: row[k] for k in headings if k in row} for row in rows), key=str)
