"""Unmodified DDP jobs on two "nodes", a real Prometheus and Alertmanager, and a webhook.

A node is a port with its own directory. RULES_SPEED=1 runs the rules as shipped, in 15 minutes.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import pytest

from tests.deploy.programs import alertmanager
from tests.deploy.rules import RULES, firing, scaled_rules
from tests.support import free_port, get, wait_for
from tests.support.servers import prometheus

SPEED = int(os.environ.get("RULES_SPEED", "10"))
RUNS = ("hang", "crash", "cancel", "slow")


@contextmanager
def rank(folder, run, number, port, master):
    """One rank under `trainstat run`, started as a scheduler would: in a session of its own."""
    variables = {"RANK": number, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master}
    variables |= {"TRAINSTAT_PORT": port, "TRAINSTAT_DIR": folder, "TRAINSTAT_LINGER": 60 // SPEED}
    command = [sys.executable, "-m", "trainstat", "run", "--run", run, "--", sys.executable]
    command += [Path(__file__).with_name("faulty_job.py"), folder / run]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with open(folder / f"{run}-{number}.log", "w") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.timeout(600 + 900 // SPEED)
def test_each_fault_is_one_notification_with_its_rank_and_a_cancellation_is_none(tmp_path):
    ports = [free_port(), free_port()]
    with ExitStack() as stack:
        manager = stack.enter_context(alertmanager(tmp_path))
        ranks = {}
        for run in RUNS:
            master = free_port()
            ranks[run] = [
                stack.enter_context(rank(tmp_path, run, number, port, master))
                for number, port in enumerate(ports)
            ]
        # Prometheus starts once all train, since a busy machine can outlast the scaled patience.
        wait_for(lambda: all(training(port) == len(RUNS) for port in ports), 400, interval=1)
        server = stack.enter_context(
            prometheus(
                tmp_path,
                ports,
                interval=f"{15_000 // SPEED}ms",
                rule_files=[str(RULES) if SPEED == 1 else scaled_rules(tmp_path, SPEED)],
                alerting={"alertmanagers": [{"static_configs": [{"targets": [manager.url[7:]]}]}]},
            )
        )
        wait_for(lambda: server.value("count(trainstat:rank_live)") == 2 * len(RUNS), 120, 0.5)
        pid = server.value('trainstat_rank_pid{run="hang", rank="1"}')

        began = time.time()
        for run in ("hang", "crash", "slow"):
            (tmp_path / "orders").write_text(run)
            (tmp_path / "orders").replace(tmp_path / run)
        for process in ranks["cancel"]:
            os.killpg(process.pid, signal.SIGTERM)

        # The hang's last symptom comes after 10 minutes. Wait until Alertmanager has muted it.
        wait_for(lambda: firing(server, "TrainstatTrainingStalled"), 120 + 720 / SPEED, 0.5)
        wait_for(lambda: "TrainstatTrainingStalled" in manager.inhibited(), 120, 0.5)
        wait_for(lambda: {"hang", "crash", "slow"} <= {*map(run_of, manager.received)}, 120, 0.5)

    for alert in manager.received:
        delay = datetime.fromisoformat(alert["startsAt"][:19] + "+00:00").timestamp() - began
        print(f"{delay:.0f} s: {alert['labels']} {alert['annotations']}")
    # A busy machine truly slows ranks down, so other warnings may come too.
    told = {run: [] for run in RUNS}
    for alerts in manager.notifications:
        if alerts[0]["labels"]["severity"] == "critical":
            told[run_of(alerts[0])].append([alert["annotations"]["summary"] for alert in alerts])
    assert told == {
        "hang": [["Rank 1 of run hang hangs in phase forward, and the others wait for it"]],
        "crash": [["Rank 1 of run crash died: exception ValueError"]],
        "cancel": [],
        "slow": [],
    }
    described = {a["annotations"]["summary"]: a["annotations"] for a in manager.received}
    assert "Rank 1 of run slow is slower than its peers in phase forward" in described
    assert f"Pid {pid:.0f}." in described[told["hang"][0][0]]["description"]


def run_of(alert):
    return alert["labels"].get("run")


def training(port):
    """How many ranks on this node have taken steps."""
    page = get(f"http://127.0.0.1:{port}/metrics").decode()
    return page.count("\ntrainstat_training_last_step_timestamp_seconds{")
