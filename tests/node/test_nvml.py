"""NVIDIA's own bindings, on a stand-in for the driver."""

import pytest

from tests.support import wait_for
from tests.support.driver import BLOCKS, HEAT, LOST, NOT_SUPPORTED, POWER_CAP, Driver
from trainstat.model.gpu import Health
from trainstat.node.nvml import Gpus

WATCH = """
from trainstat.node import nvml
nvml._LOOK_SECONDS, gpus = 0.05, nvml.Gpus()
def told(uuid):
    health = gpus.health(uuid)
    return [(x.text, x.is_hardware) for x in (*health.incidents, health.slowdown) if x]
def looks(uuid):
    return gpus.health(uuid) and len(gpus._watched[uuid]._slow)
"""


def test_without_a_driver_there_is_nothing_to_say(capfd):
    gpus = Gpus()
    assert {gpus.health("GPU-0") for _ in range(3)} == {Health()}
    assert capfd.readouterr() == ("", "")


@pytest.mark.full
def test_each_gpu_has_its_own_news_whatever_the_others_do(jobs, tmp_path):
    driver = Driver(tmp_path)
    cases = {
        "blocks": ({"code": BLOCKS}, []),
        "unsupported": ({"code": NOT_SUPPORTED}, []),
        "as-before": ({"errors": 2, "xid": 79}, []),
        "busy": ({"reasons": POWER_CAP, "clock": 1500}, []),
        "program": ({"xid": 13}, [("had Xid 13", False)]),
        "memory": ({"xid": 48}, [("had Xid 48", True)]),
        "ecc": ({"errors": 1}, [("had an uncorrected ECC error", True)]),
        "lost": ({"code": LOST}, [("was lost", True)]),
        "capped": (
            {"reasons": POWER_CAP, "clock": 900},
            [("«is|was» slowed by its power cap, to 900 of 1980 MHz", False)],
        ),
        "hot": (
            {"reasons": HEAT, "clock": 1500},
            [("«is|was» slowed by heat, to 1500 of 1980 MHz", False)],
        ),
    }
    driver.set("as-before", **cases["as-before"][0])
    server = jobs.python(**driver.environment)
    server.run(WATCH)
    wait_for(lambda: server.run(f"result = min(map(looks, {[*cases]})) > 1"))
    for uuid, (state, _) in cases.items():
        driver.set(uuid, **state)
    expected = {uuid: told for uuid, (_, told) in cases.items()}
    wait_for(lambda: server.run(f"result = {{x: told(x) for x in {[*cases]}}}") == expected)
    assert server.warnings() == []
