"""Containers that share the node directory, but not a network."""

import pytest

from tests.support import wait_for
from tests.support.jobs import remains
from tests.support.namespaces import unshare
from tests.support.scrape import Scrape, scrape

pytestmark = [pytest.mark.optional, pytest.mark.full]

LOOPBACK_UP = """
import fcntl, socket, struct
with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
"""
START = "exporter = trainstat.start(run='inside', rank={}); trainstat.step(1); exporter.flush(20)"
SCRAPE = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1", exporter.port)
connection.request("GET", "/metrics")
result = connection.getresponse().read().decode()
"""


@pytest.fixture
def container(jobs):
    job = jobs.python(under=unshare("--net"))
    job.run(LOOPBACK_UP)
    return job


def test_each_network_serves_its_own_ranks(jobs, port, container):
    outside = jobs.rank(TRAINSTAT_LINGER=0)
    assert scrape(port).states() == {"0": "running"}
    container.run(START.format(1))
    assert Scrape(container.run(SCRAPE)).states() == {"1": "running"}
    assert scrape(port).states() == {"0": "running"}

    assert outside.end() == 0
    wait_for(lambda: not remains(port))
    late = jobs.python(under=["nsenter", f"--net=/proc/{container.process.pid}/ns/net"])
    late.run(START.format(2))
    assert Scrape(container.run(SCRAPE)).states() == {"1": "running", "2": "running"}
    assert outside.warnings() == container.warnings() == late.warnings() == []


def test_a_rank_that_started_at_the_same_moment_says_why_it_has_no_endpoint(jobs, port, container):
    jobs.rank()
    assert scrape(port).states() == {"0": "running"}
    container.run("from trainstat.node import network; network.settle = lambda endpoint: endpoint")
    container.run(START.format(1))
    (warning,) = wait_for(container.warnings)
    assert "its own TRAINSTAT_DIR" in warning
    assert scrape(port).states() == {"0": "running", "1": "running"}


def test_an_operators_server_serves_ranks_in_other_networks(jobs, port, container):
    jobs.command("-m", "trainstat", "serve")
    wait_for(lambda: scrape(port))
    container.run(START.format(1))
    assert scrape(port).states() == {"1": "running"}
    assert (container.end(), container.warnings()) == (0, [])
