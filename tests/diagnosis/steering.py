"""Runs `steered_job.py` under `trainstat run`, gives it faults, and reads what is found."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import free_port, get, wait_for

_SCRIPT = Path(__file__).with_name("steered_job.py")
_PATIENCE = 240


def brief(findings):
    return {(finding["cause"], finding["rank"], finding["phase"]) for finding in findings}


class Steered:
    def __init__(self, kind, folder, orders="", program=(_SCRIPT,), options=(), **environment):
        self.port = free_port()
        self.orders, self.log, self.summary = (folder / f"{self.port}.{x}" for x in "ols")
        self.give(orders)
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
        launcher = [] if kind.startswith("alone") else [*launcher, f"--master-port={free_port()}"]
        run = ["-m", "trainstat", "run", f"--port={self.port}", f"--summary={self.summary}"]
        run += [*options, "--"]
        command = [sys.executable, *run, sys.executable, *launcher, *program, kind, self.orders]
        environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **environment}
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env={**os.environ, **environment}
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()  # `run` and torchrun pass it on
        self.process.wait(90)

    def give(self, orders):
        self.orders.with_suffix(".new").write_text(orders)
        self.orders.with_suffix(".new").replace(self.orders)

    def status(self):
        return json.loads(get(f"http://127.0.0.1:{self.port}/status.json", timeout=60))

    def ranks(self):
        return [rank for run in self.status()["runs"] for rank in run["ranks"]]

    def until(self, condition):
        return wait_for(condition, _PATIENCE, 1)

    def until_training(self, steps=3):
        self.until(
            lambda: (ranks := self.ranks()) and all((r["step"] or 0) >= steps for r in ranks)
        )

    def finds(self, *expected, besides=()):
        """Wait for these findings. No other may come meanwhile. Returns when each came."""
        began, came = time.monotonic(), {}

        def all_came():
            findings = self.status()["findings"]
            assert brief(findings) <= {*expected, *besides}, findings
            for finding in findings:
                came.setdefault(finding["cause"], (time.monotonic() - began, finding["message"]))
            return brief(findings) >= set(expected)

        self.until(all_came)
        print(self.process.args[-2], came)  # for `pytest -s`: the seconds that each took
        return came

    def finds_nothing(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert not (findings := self.status()["findings"]), findings
            time.sleep(1)

    def ended(self):
        """The summary."""
        self.process.wait(_PATIENCE)
        return json.loads(self.summary.read_text())
