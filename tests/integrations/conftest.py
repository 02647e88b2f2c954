import gc
import sys

import pytest

import trainstat
from tests.support.scrape import collect


@pytest.fixture(autouse=True)
def _loopback_and_offline(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _forget_compilations():
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.counters.clear()


@pytest.fixture
def polled():
    """Scrape the default registry, having waited for its watched sources however long they take."""

    def scrape():
        trainstat.store.store.DEFAULT.watchers.poll(patience=60)
        return collect()

    return scrape


@pytest.fixture
def warnings(caplog):
    """A function that gives what trainstat has logged."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "trainstat"]


@pytest.fixture
def looks(monkeypatch):
    """A list with an item for each call of a module that did not take the short way."""
    from trainstat.integrations.torch.step import forward

    looks, look = [], forward._look_closely
    monkeypatch.setattr(forward, "_look_closely", lambda *args: looks.append(1) or look(*args))
    return looks


@pytest.fixture
def manual_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def now(monkeypatch):
    """A clock that moves only when the test adds to `now.seconds`."""

    class Now:
        seconds = 1000.0

    monkeypatch.setattr(trainstat.runtime.clock, "monotonic", lambda: Now.seconds)
    trainstat.store.store.DEFAULT.clear()  # it was born by the real clock
    return Now
