"""Each `--fault` is found, on the rank that has it. The demos run side by side, to save time."""

import json

import pytest

from tests.support import get, wait_for

pytestmark = pytest.mark.full

# By fault: the cause and the rank of its finding.
EXPECTED = {
    "crash": ("crash", "1"),
    "nan": ("nonfinite", None),
    "straggler": ("straggler", "1"),
    "hang": ("hang", "1"),
    "leak": ("memory_leak", "1"),
}


def test_every_fault_is_found_and_a_healthy_demo_has_no_finding(jobs, port):
    jobs.command("-m", "trainstat", "serve")

    def status():
        return json.loads(get(f"http://127.0.0.1:{port}/status.json", timeout=60))

    wait_for(status, timeout=120)
    demo = ("-m", "trainstat", "demo", "--run")
    jobs.command(*demo, "healthy")
    for fault in EXPECTED:
        jobs.command(*demo, fault, "--fault", fault, "--ranks", 2, "--fault-after", 3)

    found = set()

    def all_found():
        found.update((f["run"], f["cause"], f["rank"]) for f in status()["findings"])
        return found >= {(fault, *finding) for fault, finding in EXPECTED.items()}

    try:
        wait_for(all_found, timeout=300, interval=2)
    finally:
        print(found)  # shown if the test fails
    assert "healthy" not in {run for run, *_ in found}
    (healthy,) = (run for run in status()["runs"] if run["name"] == "healthy")
    assert healthy["loop"] == healthy["ranks"][0]["loops"][0]["name"] == "train"
    assert healthy["loss"] > 0
