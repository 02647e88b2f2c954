import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, tool
from trainstat.cli import main

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def services():
    file = DEPLOY / "compose/compose.yml"
    command = [tool("docker-compose"), "-f", file, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command))["services"]


def mounts(service):
    """The source of each path that is mounted from the repository."""
    binds = [volume for volume in service.get("volumes", []) if volume["type"] == "bind"]
    return {volume["target"]: Path(volume["source"]) for volume in binds}


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_mounted_files_exist_and_name_only_ports_that_a_service_has(services):
    text = json.dumps([service.get("environment") for service in services.values()])
    for service in services.values():
        for source in mounts(service).values():
            assert source.exists()
            text += source.read_text() if source.parent.name == "compose" else ""
    used = set(re.findall(r'(?://|")([a-z]+):(\d+)', text))
    assert len(used) == 4
    for name, port in used:
        assert int(port) in [each["target"] for each in services[name]["ports"]]


def test_the_demos_are_given_options_that_exist(services):
    for name in ("demo", "demo-otlp"):
        command, *options = services[name]["command"]
        assert main.commands[command].make_context(command, options).params["duration"] is None


@pytest.mark.parametrize(
    "file",
    [f"{folder}/prometheus.yml" for folder in ("prometheus", "compose", "slurm")]
    + ["prometheus/large-cluster.yml"],
)
def test_promtool_accepts_each_configuration_with_the_rules(file):
    command = [tool("promtool"), "check", "config", DEPLOY / file]
    output = subprocess.check_output(command, text=True)
    assert "1 rule files found" in output
    assert "WARNING" not in output
