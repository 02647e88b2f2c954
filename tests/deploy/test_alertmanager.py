"""Which alerts the shipped Alertmanager file mutes."""

import json
import re
import urllib.request

from tests.deploy.programs import alertmanager
from tests.deploy.rules import ALERTS, RULES
from tests.support import get, wait_for

SLOWER = ["ThroughputDrop"]
HELD_UP = ["TrainingStalled", "DataStarved", "DataWaitStraggler", "ComputeStraggler", *SLOWER]
# Each cause, with the symptoms that come with it.
FAULTS = {
    "RankDied": ["RankSilent", "RankHung", "OutOfMemory", "RunVanished", *HELD_UP],
    "RankHung": HELD_UP,
    "RankSilent": ["LoopIdle", *HELD_UP],
    "TrainingStalled": SLOWER,
    "DataStarved": SLOWER,
    "ComputeStraggler": SLOWER,
    "GcPausesLong": ["ComputeStraggler", *SLOWER],
    "AllocatorRetries": ["PoolMissSpike", "PoolHitRatioLow", "ComputeStraggler", *SLOWER],
    "PoolMissSpike": ["PoolHitRatioLow", *SLOWER],
    "ThroughputDrop": [],
}


def test_every_alert_named_exists():
    text = RULES.with_name("alertmanager.yml").read_text()
    names = re.findall(r"Trainstat\(?([\w|]+)", text)
    assert {f"Trainstat{name}" for name in "|".join(names).split("|")} <= ALERTS.keys()


def test_only_the_cause_is_left_in_each_run(tmp_path):
    alerts = [
        {"labels": {"alertname": f"Trainstat{name}", "run": cause, "rank": "1"}}
        for cause, symptoms in FAULTS.items()
        for name in (cause, *symptoms)
    ]
    with alertmanager(tmp_path) as manager:
        url = f"{manager.url}/api/v2/alerts"
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(alerts).encode(), headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

        def left():
            shown = [alert["labels"] for alert in json.loads(get(f"{url}?inhibited=false"))]
            return {(labels["run"], labels["alertname"]) for labels in shown}

        wait_for(lambda: left() == {(cause, f"Trainstat{cause}") for cause in FAULTS}, 60, 0.5)
