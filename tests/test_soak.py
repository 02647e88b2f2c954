"""Seeded runs of faults against ranks, a Prometheus and an OTLP receiver.

`make soak` runs them for longer. SOAK_SECONDS and SOAK_SEED choose the length and the faults.
"""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from http.client import HTTPException

from tests.integrations.test_automatic import RUN, TORCHRUN, launch
from tests.support import get, servers, wait_for
from tests.support.jobs import node_directory, on_demand_servers
from tests.support.scrape import scrape

SECONDS = float(os.environ.get("SOAK_SECONDS", 20))
SEED = int(os.environ.get("SOAK_SEED", 1))
RANKS, SURVIVORS = range(8), range(4, 8)

TRAINING = """
import threading
trainstat.start()
steps, stopping = 0, False
trainstat.watch(lambda: MemoryPoolStats(pool_hits=5 * steps))
def train():
    global steps
    for _ in trainstat.track(iter(lambda: stopping, True), samples=2):
        trainstat.record(GcStats(freed_bytes=3)); steps += 1; time.sleep(0.01)
training = threading.Thread(target=train)
training.start()
"""
PER_STEP = {"training_samples_total": 2, "gc_freed_bytes_total": 3, "pool_hits_total": 5}


class Node:
    """Takes away what a node's ranks report to, and checks what is served in between."""

    def __init__(self, port, receiver):
        self.port, self.receiver = port, receiver
        self.random = random.Random(SEED)
        self.highest = {}  # of each counter of each rank's present life
        self.scrapes = 0
        self.faults = [
            self.kill_the_server,
            self.take_the_collector_away,
            self.delete_the_directory,
        ]
        self.variables = {
            "TRAINSTAT_RUN": "soak",
            "TRAINSTAT_LINGER": "600",
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.otlp_endpoint,
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        }

    def soak(self):
        done, until = Counter(), time.monotonic() + SECONDS
        while time.monotonic() < until:
            for fault in self.random.sample(self.faults, len(self.faults)):
                fault()
                done[fault.__name__] += 1
                self.observe(self.random.uniform(0, 2))
        self.observe(5)
        print(f"seed {SEED}: {dict(done)}, {self.scrapes} scrapes checked")

    def kill_the_server(self):
        for server in wait_for(partial(on_demand_servers, self.port)):
            with suppress(ProcessLookupError):
                os.kill(server, signal.SIGKILL)

    def take_the_collector_away(self):
        self.receiver.stop()
        self.observe(self.random.uniform(1, 4))
        self.receiver.start()

    def delete_the_directory(self):
        shutil.rmtree(node_directory(self.port), ignore_errors=True)

    def observe(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            with suppress(OSError, HTTPException):  # between two servers
                self.check()
                self.scrapes += 1
            time.sleep(0.1)

    def check(self):
        for sample in scrape(self.port).samples:  # fails on a duplicate
            if "run" in sample.labels and sample.name.endswith(("_total", "_count", "_sum")):
                assert sample.labels["run"] == "soak"
                seen = self.highest.setdefault(sample.labels["rank"], {})
                key = sample.name, frozenset(sample.labels.items())
                assert sample.value >= seen.get(key, 0), sample
                seen[key] = sample.value


class RestartingNode(Node):
    """Eight ranks that call trainstat, half of which are also killed and started again."""

    def __init__(self, jobs, port, receiver):
        super().__init__(port, receiver)
        self.jobs = jobs
        self.ranks = {rank: self.launch(rank) for rank in RANKS}
        self.faults.append(self.restart_a_rank)

    def launch(self, rank):
        job = self.jobs.python(RANK=rank, **self.variables)
        job.run(TRAINING)
        return job

    def restart_a_rank(self):
        rank = self.random.choice([rank for rank in RANKS if rank not in SURVIVORS])
        self.ranks[rank].process.kill()
        assert self.ranks[rank].process.wait() == -signal.SIGKILL  # it had not failed by itself
        wait_for(lambda: scrape(self.port).states().get(str(rank)) != "running")
        self.ranks[rank] = self.launch(rank)
        wait_for(lambda: scrape(self.port).states().get(str(rank)) == "running")
        self.highest.pop(str(rank), None)


class HealthyNode(Node):
    """No rank fails, so nothing may be found."""

    def check(self):
        super().check()
        assert json.loads(get(f"http://127.0.0.1:{self.port}/status.json"))["findings"] == []


def by_rank(database, query):
    return sorted((labels["rank"], value) for labels, value in database.query(query))


def test_faults_harm_no_rank_and_the_totals_stay_exact(jobs, port, tmp_path):
    with (
        servers.victoria_metrics(tmp_path) as pushed,
        servers.prometheus(tmp_path, [port]) as scraped,
    ):
        cluster = RestartingNode(jobs, port, pushed)
        cluster.soak()
        assert set(cluster.highest) == set(map(str, RANKS))

        steps = {}
        for rank, job in cluster.ranks.items():
            stop = "assert training.is_alive(); stopping = True; training.join(); result = steps"
            steps[str(rank)] = job.run(stop)
            assert job.end() == 0
        assert [job.log for job in jobs.started if "Traceback" in job.log.read_text()] == []

        for database in (scraped, pushed):
            wait_for(partial(database.value, 'sum(trainstat_rank_state{state="finished"}) == 8'))
            for metric, each in PER_STEP.items():
                found = by_rank(database, f"trainstat_{metric}")
                assert found == [(rank, each * count) for rank, count in steps.items()]
                survivors = f'trainstat_{metric}{{rank=~"{"|".join(map(str, SURVIVORS))}"}}'
                assert database.value(f"sum(resets({survivors}[1d]))") == 0
            assert database.value('sum(trainstat_exporter_errors_total{kind="internal"})') == 0
        own = get(f"{scraped.url}/metrics").decode()
        assert "\nprometheus_target_scrapes_sample_duplicate_timestamp_total 0\n" in own


def test_faults_change_nothing_in_an_unmodified_pytorch_job(port, tmp_path):
    command = f"exec {TORCHRUN} --nproc-per-node 3 until_told.py"
    summary, measured, bare = (tmp_path / name for name in ("summary", "measured", "bare"))
    with (
        servers.victoria_metrics(tmp_path) as pushed,
        servers.prometheus(tmp_path, [port]) as scraped,
    ):
        node = HealthyNode(port, pushed)
        run = [*RUN[:-1], f"--summary={summary}", "--"]
        with launch(measured, command, run, **node.variables) as job:
            try:
                wait_for(lambda: len(scrape(port).select("training_samples_total")) == 3, 240)
                node.soak()
            finally:
                (measured / "stop").touch()
                _, err = job.communicate(timeout=240)
        assert (job.returncode, "Traceback" in err) == (0, False), err
        results = {path.name: path.read_text() for path in measured.glob("result*")}
        epochs, samples = results["result0"].split()[:2]

        for database in (scraped, pushed):
            wait_for(partial(database.value, 'sum(trainstat_rank_state{state="finished"}) == 3'))
            found = by_rank(database, "trainstat_training_samples_total")
            assert found == [(rank, int(samples)) for rank in "012"]
            assert database.value("sum(resets(trainstat_training_samples_total[1d]))") == 0
            errors = 'sum(trainstat_exporter_errors_total{kind=~"internal|integration"})'
            assert database.value(errors) == 0
        node.check()
    assert json.loads(summary.read_text())["findings"] == []

    with launch(bare, f"{command} {epochs}") as job:
        _, err = job.communicate(timeout=500)
    assert {path.name: path.read_text() for path in bare.glob("result*")} == results, err
