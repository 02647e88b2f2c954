"""A job that gevent patches, at any moment."""

import os
import signal
import ssl
import urllib.request
from pathlib import Path

import pytest
import trustme

from tests.support import wait_for
from tests.support.jobs import on_demand_server, on_demand_servers
from tests.support.receivers import HttpReceiver, points
from tests.support.scrape import scrape

pytestmark = pytest.mark.full

PATCH = """
import warnings; from gevent import monkey
warnings.simplefilter("ignore", monkey.MonkeyPatchWarning); monkey.patch_all()
"""
IMPORT = "import trainstat\n"
START = """
exporter = trainstat.start(); trainstat.watch(lambda: trainstat.MemoryPoolStats(pool_hits=7))
"""
# Reading stdin does not yield to other greenlets, just as a training step does not.
WORK = """
import gevent, sys
gevent.joinall([gevent.spawn(trainstat.step, 1) for _ in range(3)])
print(exporter.port, exporter.flush(20), flush=True)
for line in sys.stdin:
    trainstat.step(1)
exporter.close(); gevent.sleep(0.1)
"""
ORDERS = {
    "before-import": PATCH + IMPORT + START + WORK,
    "before-start": IMPORT + PATCH + START + WORK,
    "after-start": IMPORT + START + PATCH + WORK,
}
any_order = pytest.mark.parametrize("code", ORDERS.values(), ids=ORDERS)


def started(jobs, code, **environment):
    job = jobs.command("-c", code, **environment)
    port, flushed = job.process.stdout.readline().split()
    assert flushed == "True", job.log.read_text()
    return job, int(port)


def step_until_shown(job, port):
    before = scrape(port).value("training_samples_total")
    job.send("step")
    wait_for(lambda: scrape(port).value("training_samples_total") == before + 1)


@any_order
def test_a_busy_job_is_published_and_pushed_and_replaces_a_killed_server(jobs, code):
    with HttpReceiver() as receiver:
        job, port = started(jobs, code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
        assert points(receiver.requests, "trainstat_training_samples_total")
        wait_for(lambda: scrape(port).value("pool_hits_total") == 7)
        os.kill(first := on_demand_server(port), signal.SIGKILL)
        wait_for(lambda: set(on_demand_servers(port)) - {first})
        step_until_shown(job, port)
        assert (job.end(), job.warnings()) == (0, [])
    assert scrape(port).states() == {"0": "finished"}


@any_order
@pytest.mark.parametrize("setting", [{"TRAINSTAT_SERVE": "thread"}, {"TRAINSTAT_PORT": 0}], ids=str)
def test_a_busy_job_serves_from_a_thread_and_leaks_no_descriptor(jobs, code, setting):
    job, port = started(jobs, code, **setting)
    step_until_shown(job, port)
    descriptors = Path(f"/proc/{job.process.pid}/fd")
    before = len(os.listdir(descriptors))
    assert {scrape(port).value("training_samples_total") for _ in range(30)} == {4}
    wait_for(lambda: len(os.listdir(descriptors)) < before + 10)
    assert (job.end(), job.warnings()) == (0, [])


@any_order
def test_a_thread_serves_tls(jobs, code, tmp_path):
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    job, port = started(jobs, code, TRAINSTAT_PORT=0, TRAINSTAT_TLS_CERT=tmp_path / "pem")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=client)
    )
    with opener.open(f"https://127.0.0.1:{port}/metrics", timeout=20) as reply:
        assert b"trainstat_training_samples_total" in reply.read()
    assert (job.end(), job.warnings()) == (0, [])
