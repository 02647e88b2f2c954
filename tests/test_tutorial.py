"""The tutorial, typed into one shell. Only its ports are changed, to free ones."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.grafana.boards import PANELS, ask, shown
from tests.support import ROOT, free_port, get, tool, wait_for
from tests.support.scrape import scrape
from tests.support.servers import Database

pytestmark = pytest.mark.full


def checkout(folder):
    """A copy of what the tutorial's commands read."""
    for tree in ("src", "deploy/prometheus"):
        shutil.copytree(ROOT / tree, folder / tree)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, folder)
    return folder


def as_pattern(line):
    """A line of sample output, where `...` is anything and an unquoted number is any but 0."""
    pattern = re.escape(line.removesuffix(" ..."))
    return re.sub(r'(?<!")\b\d+', r"[1-9][\\d,]*", pattern)


class Shell:
    def __init__(self, process, output):
        self.process, self.output = process, output

    def run(self, commands):
        """The status of the first command that failed, or 0, and what they all printed."""
        script = f"status=0; {{\n{commands}\n}} </dev/null >'{self.output}' 2>&1; echo $status"
        print("trap 'status=$?' ERR;", script, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline()), self.output.read_text()

    def repeat_until_as_shown(self, session):
        command, *lines = session.removeprefix("$ ").splitlines()
        printed = []

        def matches():
            printed[:] = status, output = self.run(command)
            return status == 0 and all(re.search(as_pattern(line), output) for line in lines)

        try:
            wait_for(matches, timeout=180, interval=3)
        except AssertionError:
            pytest.fail(f"the tutorial shows\n{session}but the command gave {printed}")


def check_the_panels(page, prometheus):
    """Each panel in the table for Grafana shows the text that the table gives for it."""
    (board,) = re.findall(r"`grafana/dashboards/trainstat-(\w+)\.json`", page)
    (run,) = re.findall(r"\*\*Run\*\* to `(\w+)`", page)
    rows = re.findall(r"^\| ([^|]+) \|[^`\n]*`(.+)`", page, re.M)
    assert len(rows) == 2
    for title, text in rows:
        (panel,) = [p for key, p in PANELS.items() if re.fullmatch(rf"{board} \w+: {title}", key)]

        def has_text(panel=panel, text=text):
            now = time.time()
            answers = [ask(prometheus, t, now, interval=15, run=run) for t in panel["targets"]]
            return text in str(shown(panel, answers))

        wait_for(has_text, timeout=90, interval=3)


def test_the_fault_shows_on_the_page_in_prometheus_as_an_alert_and_in_the_panels(
    spawn, monkeypatch, tmp_path, port
):
    ports = {"23640": port, "9090": free_port(), "9093": free_port()}

    def on_free_ports(file):
        return re.sub("|".join(ports), lambda found: str(ports[found[0]]), file.read_text())

    page = on_free_ports(ROOT / "docs/tutorial.md")
    folder = checkout(tmp_path / "checkout")
    configuration = folder / "deploy/prometheus/prometheus.yml"
    configuration.write_text(on_free_ports(configuration))
    programs = sys.executable, tool("prometheus"), tool("promtool")
    path = [str(Path(program).parent) for program in programs]
    monkeypatch.setenv("PATH", os.pathsep.join([*path, os.environ["PATH"]]))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shell = Shell(spawn(["bash"], cwd=folder, text=True), tmp_path / "output")

    *steps, (_, stop) = re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S)
    for language, block in steps:
        if language == "console":
            shell.repeat_until_as_shown(block)
        else:
            status, output = shell.run(block)
            assert status == 0, output
    assert shell.run("command -v trainstat")[1].startswith(str(tmp_path))
    # Prometheus's own pages are not opened: an unpacked Debian package cannot find their templates.
    assert b"trainstat" in get(re.search(r"Open <(.*?)>", page)[1])
    check_the_panels(page, Database(None, ports["9090"], None))

    assert shell.run(f"{stop}wait")[0] == 0
    assert scrape(port).states(run="demo") == dict.fromkeys("0123", "finished")
