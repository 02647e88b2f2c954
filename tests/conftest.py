import os
import shutil
import signal
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest

import trainstat.lifetime
import trainstat.store.store
from tests.support import ROOT, free_port
from tests.support.jobs import Jobs
from trainstat.runtime import clock as real_clock

_OUTSIDE = ("TRAINSTAT_", "OTEL_", "SLURM_", "OMPI_", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
_OUTSIDE += ("PMI", "MV2_", "NODE_RANK", "LOCAL_RANK", "_TRAINSTAT_")

# A shell starts a background command with these ignored, and our children would inherit that.
for _number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


# Everything in these is `full`, and may import what `make test` does not install.
_FULL = ("deploy", "device", "grafana", "integrations", "outputs/page")
_FULL += ("test_packaging.py", "test_soak.py")


def _is_full(path):
    return any(path.is_relative_to(ROOT / "tests" / name) for name in _FULL)


def pytest_ignore_collect(collection_path, config):
    return (config.option.markexpr == "not full" and _is_full(collection_path)) or None


def pytest_itemcollected(item):
    if _is_full(item.path):
        item.add_marker("full")


@pytest.fixture(autouse=True)
def port(monkeypatch, tmp_path_factory):
    """Give each test, and the processes it starts, a port and a node directory of its own."""
    for variable in [name for name in os.environ if name.startswith(_OUTSIDE)]:
        monkeypatch.delenv(variable)
    port = free_port()
    monkeypatch.setenv("TRAINSTAT_PORT", str(port))
    monkeypatch.setenv("TRAINSTAT_DIR", str(parent := tmp_path_factory.mktemp("node")))
    trainstat.store.store.DEFAULT.clear()  # it may have been born by another test's clock
    yield port
    trainstat.lifetime.end_all("finished")
    trainstat.store.store.DEFAULT.clear()
    shutil.rmtree(parent, ignore_errors=True)  # with nobody lingering, an on-demand server leaves


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the test adds to `clock.now`."""
    fake = SimpleNamespace(now=0.0)
    monkeypatch.setattr(real_clock, "monotonic", lambda: fake.now)
    monkeypatch.setattr(real_clock, "wall", lambda: 1_800_000_000 + fake.now)
    trainstat.store.store.DEFAULT.clear()  # it was born by the real clock
    return fake


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and "optional" not in report.keywords:
        report.outcome = "failed"
        report.longrepr = f"Nothing may skip under CI=true: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.fixture
def spawn(monkeypatch):
    """Start a process in a session of its own, which ends with the test."""
    monkeypatch.setenv("TRAINSTAT_LINGER", "20")
    started = []

    def start(command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, start_new_session=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
