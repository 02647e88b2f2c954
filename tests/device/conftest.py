"""Each test here takes its device as a parameter: the simulator, or with TEST_DEVICE=cuda a GPU."""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.diagnosis.steering import Steered

JOB = Path(__file__).with_name("job.py")


def truth(folder, rank):
    return json.loads((folder / f"{rank}.json").read_text())


@pytest.fixture(params=[os.environ.get("TEST_DEVICE", "simulator")])
def device(request):
    assert request.param == "simulator" or torch.cuda.is_available(), "PyTorch sees no CUDA device"
    return request.param


@pytest.fixture
def on_device(device):
    """What goes between `python` and a program."""
    return ("-m", "tests.device.simulator") if device == "simulator" else ()


@pytest.fixture
def simulator(device):
    if device != "simulator":
        pytest.skip("only the simulator can do or tell this")


@pytest.fixture
def start(device, on_device, tmp_path):
    """Starts `job.py` under `trainstat run`. The simulator writes its truth to `tmp_path`."""

    def start(kind, orders="", **variables):
        if device == "cuda" and not kind.startswith("alone") and torch.cuda.device_count() < 3:
            pytest.skip("three ranks need three GPUs")
        variables |= {"SIMULATOR_TRUTH": str(tmp_path), "NCCL_SOCKET_IFNAME": "lo"}
        return Steered(kind, tmp_path, orders, (*on_device, JOB), **variables)

    return start
