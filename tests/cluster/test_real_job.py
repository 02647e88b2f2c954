"""A real job of four ranks on two machines, asked by hosts, by record and through Prometheus.

Each machine is a `trainstat run` with a server and a torchrun of its own. The second one's wall
clock is five minutes ahead, for every Python on it.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.deploy.rules import RULES
from tests.support import free_port, servers, wait_for
from trainstat.cluster.sources import Sources

pytestmark = pytest.mark.full
SCRIPT = Path(__file__).parents[1] / "diagnosis/steered_job.py"
SKEWED = "import time; real = time.time; time.time = lambda: real() + 300\n"


class TwoMachines:
    def __init__(self, folder, stack):
        self.folder, self.orders, self.processes = folder, folder / "orders", []
        self.servers = []
        self.give("")
        ports, master = [free_port(), free_port()], free_port()
        for index, port in enumerate(ports):
            self._start(index, port, master)
        stack.callback(self.stop, self.servers)
        stack.callback(self.stop)
        options = {"interval": "15s", "rule_files": [str(RULES)]}
        self.prometheus = stack.enter_context(servers.prometheus(folder, ports, **options))
        self.routes = {
            "hosts": Sources([f"127.0.0.1:{port}" for port in ports], None, None),
            "record": Sources([str(folder / "record")], None, None),
            "prometheus": Sources([], None, None),
        }
        self.routes["prometheus"].add_prometheus(f"127.0.0.1:{self.prometheus.port}", None)
        wait_for(lambda: all(map(self._trains, self.routes.values())), 240, 1)
        first, second = (server.fetch()["time"] for server in self.routes["hosts"].servers.values())
        assert second - first > 290

    def _start(self, index, port, master):
        run = ["run", f"--port={port}", f"--record={self.folder}/record", "--run=job"]
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
        launcher += ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={master}"]
        variables = {"TRAINSTAT_NODE_NAME": f"node{index}", "GLOO_SOCKET_IFNAME": "lo"}
        if index:
            (self.folder / "skew").mkdir()
            (self.folder / "skew/sitecustomize.py").write_text(SKEWED)
            variables["PYTHONPATH"] = str(self.folder / "skew")
        command = [sys.executable, "-m", "trainstat", *run, f"--summary={self.folder}/{index}.json"]
        command += ["--", sys.executable, *launcher, SCRIPT, "ddp", self.orders]
        with open(self.folder / f"{index}.log", "w") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | variables}
            # An operator's server, which stays after the job and has its machine's clock.
            serve = [sys.executable, "-m", "trainstat", "serve", f"--port={port}"]
            serve += ["--linger=360"] * index  # the kernel dates its files by the true clock
            self.servers.append(subprocess.Popen(serve, **options))
            self.processes.append(subprocess.Popen(command, **options))

    def _trains(self, route):
        steps = [rank.step or 0 for run in route.status().runs for rank in run.ranks]
        return len(steps) == 4 and min(steps) > 25

    def give(self, orders):
        self.orders.with_suffix(".new").write_text(orders)
        self.orders.with_suffix(".new").replace(self.orders)

    def stop(self, processes=None):
        for process in processes or self.processes:
            process.terminate()
        for process in processes or self.processes:
            process.wait(90)

    def told(self):
        self.statuses = {name: route.status() for name, route in self.routes.items()}
        said = {
            name: {(f.cause, f.ranks, f.host, f.phase) for f in status.findings}
            for name, status in self.statuses.items()
        }
        firing = self.prometheus.query('ALERTS{alertstate="firing"}')
        return said | {"alerts": {(labels["alertname"], labels["rank"]) for labels, _ in firing}}

    def finds(self, fault, finding, alert):
        """Each route must come to tell this, and never anything else."""
        began, came = time.monotonic(), {}
        self.give(fault)

        def all_came():
            for name, told in self.told().items():
                expected = {(alert, rank) for rank in finding[1]} if name == "alerts" else {finding}
                assert told <= expected, (name, self.statuses.get(name))
                if told == expected:
                    came.setdefault(name, round(time.monotonic() - began))
            return len(came) == 4

        wait_for(all_came, 300, 1)
        print(fault, came)  # for `pytest -s`: the seconds that each took

    def finds_nothing(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert not any((told := self.told()).values()), told
            time.sleep(2)

    def summaries(self):
        for process in self.processes:
            process.wait(120)
        return [json.loads((self.folder / f"{index}.json").read_text()) for index in range(2)]


@pytest.fixture
def job(tmp_path):
    with ExitStack() as stack:
        yield TwoMachines(tmp_path, stack)


def test_a_hang_and_the_summary_of_the_job_that_is_then_cancelled(job):
    job.finds("hang:3:backward", ("hang", ("3",), "node1", "backward"), "TrainstatRankHung")
    job.stop()
    for summary in job.summaries():
        assert [(each["cause"], each["rank"]) for each in summary["findings"]] == [("hang", "3")]
        assert len(summary["runs"][0]["ranks"]) == 4


def test_a_crash(job):
    job.finds("raise:2:forward", ("crash", ("2",), "node1", "forward"), "TrainstatRankDied")
    for summary in job.summaries():
        [finding] = summary["findings"]
        assert finding["message"].startswith("Rank 2 raised ValueError in forward, at steered_job")


def test_a_slow_rank(job):
    slow = "straggler", ("1",), "node0", "forward"
    job.finds("slow:1:forward", slow, "TrainstatComputeStraggler")


def test_a_slow_machine(job):
    slow = "straggler", ("2", "3"), "node1", "backward"
    job.finds("slow:2:backward slow:3:backward", slow, "TrainstatComputeStraggler")


def test_a_long_evaluation_and_a_cancellation_raise_nothing(job):
    job.give("evaluate:0")
    job.finds_nothing(100)
    job.stop()
    job.finds_nothing(100)
    assert [summary["findings"] for summary in job.summaries()] == [[], []]
    assert {route.status().runs[0].state for route in job.routes.values()} == {"stopped"}
