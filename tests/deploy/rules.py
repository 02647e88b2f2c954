"""The shipped alert rules, as data and sped up for tests against a live Prometheus."""

import re

import yaml

from tests.support import ROOT

RULES = ROOT / "deploy/prometheus/rules.yml"
GROUPS = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def scaled_rules(folder, speed):
    """Write the shipped rules with time running `speed` times faster, and return the file's path.

    Windows, offsets, intervals, `for`, `keep_firing_for` and the durations written as `N * 60`
    shrink; other thresholds do not. Scrape every 15 / `speed` seconds:

        prometheus(folder, [port], interval="1s", rule_files=[scaled_rules(folder, 15)])
    """

    def shrink(match):
        return f"{round(int(match[1]) * _SECONDS[match[2]] * 1000 / speed)}ms"

    path = folder / "scaled-rules.yml"
    # The look-behind spares the names of recorded series, such as `...:rate2m`.
    text = re.sub(r"(?<=[\[ ])(\d+)([smh])\b", shrink, RULES.read_text())
    path.write_text(re.sub(r"\* 60\b", f"* {60 / speed}", text))
    return str(path)


def rules_behind(*alerts):
    """These alerts and every rule that they draw on, in the order of the file."""
    every = [rule for group in GROUPS for rule in group["rules"]]
    needed, names = [], set(alerts)
    while more := [
        r for r in every if r not in needed and r.get("alert", r.get("record")) in names
    ]:
        needed += more
        names.update(re.findall(r"trainstat:[\w:]+|Trainstat\w+", str([r["expr"] for r in more])))
    return [rule for rule in every if rule in needed]


def firing(prometheus, alert):
    """The labels of each firing instance of this alert."""
    rows = prometheus.query(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')
    return [labels for labels, _ in rows]
