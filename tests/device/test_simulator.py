"""The simulator notices what the other tests rely on it to notice."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("simulator")
PROGRAM = """
import os, threading, torch
from tests.device import simulator
from tests.device.simulator import truth
simulator.install()
x, event = torch.ones(1, device="cuda"), torch.cuda.Event(enable_timing=True)
{}
print(__import__("json").dumps(truth.read()))
"""


def truth_after(code):
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM.format(code)]))


def test_the_host_runs_ahead_and_each_kind_of_synchronisation_counts():
    truth = truth_after(
        "torch.cuda._sleep(10**9); event.record(); assert not event.query()\n"
        "x.item(); assert event.query()\n"
        "x.cpu(), event.synchronize(), torch.cuda.synchronize(), x.sum(), x + 1"
    )
    assert (truth["synchronisations"], truth["busy"]) == (4, pytest.approx(1))


def test_forbidden_calls_count():
    truth = truth_after(
        "event.record()\n"
        "with torch.cuda.device(1): event.query()\n"
        "if not os.fork(): del event; os._exit(0)\n"
        "os.wait()\n"
        "try:\n"
        "  with torch.cuda.graph(torch.cuda.CUDAGraph()):\n"
        "    (thread := threading.Thread(target=event.query)).start(), thread.join()\n"
        "except RuntimeError: pass"
    )
    assert truth["violations"].keys() == {
        "a call on another device",
        "a call in a forked child",
        "an unsafe call during a capture",
    }
