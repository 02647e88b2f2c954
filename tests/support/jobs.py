"""Real Python processes that a test drives one statement at a time."""

import ast
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support import wait_for

PRELUDE = "import os, sys, time, trainstat\nfrom trainstat import GcStats, MemoryPoolStats\n"
_SERVANT = """
import ast
for line in sys.stdin:
    result = None
    exec(ast.literal_eval(line))
    print(repr(result), flush=True)
"""


class Job:
    def __init__(self, command, log, **environment):
        self.log = log
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        with open(log, "w") as stderr:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                env=environment,
            )

    def send(self, code):
        print(repr(code), file=self.process.stdin, flush=True)

    def run(self, code):
        """Run `code` in the process, and return what it assigned to `result`."""
        self.send(code)
        reply = self.process.stdout.readline()
        assert reply, self.log.read_text()
        return ast.literal_eval(reply)

    def end(self):
        """Let the script reach its end, and return the exit status."""
        self.process.stdin.close()
        return self.process.wait(60)

    def warnings(self):
        lines = self.log.read_text().splitlines()
        return [line for line in lines if not line.startswith("trainstat: metrics at")]


class Jobs:
    """Starts processes, and kills those that are left at the end."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def command(self, *arguments, under=(), **environment):
        log = self.folder / f"job-{len(self.started)}.log"
        command = [*under, sys.executable, *map(str, arguments)]
        self.started.append(Job(command, log, **environment))
        return self.started[-1]

    def python(self, **environment):
        return self.command("-c", PRELUDE + _SERVANT, **environment)

    def rank(self, rank=0, freed=1, run="job", **environment):
        """A started rank that has published one collection of `freed` bytes."""
        job = self.python(RANK=rank, TRAINSTAT_RUN=run, **environment)
        job.run(f"exporter = trainstat.start(); trainstat.record(GcStats(freed_bytes={freed}))")
        job.run("exporter.flush(20)")
        return job

    def script(self, code, **environment):
        path = self.folder / f"script{len(self.started)}.py"
        path.write_text(PRELUDE + code)
        return self.command(path, **environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self.started:
            with suppress(BrokenPipeError), job.process:
                job.process.kill()


def node_directory(port):
    return Path(os.environ["TRAINSTAT_DIR"], f"trainstat-{os.geteuid()}-{port}")


def remains(port):
    """What is in the node directory, beside the runs that are kept."""
    return [path.name for path in node_directory(port).glob("*") if path.name != "runs"]


def on_demand_servers(port):
    """The ids of the server processes that this test's ranks started for `port`."""
    marks = [os.path.realpath(os.environ["TRAINSTAT_DIR"]) + '"', f'"port":{port},']
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if b"trainstat.node.daemon" in (process / "cmdline").read_bytes():
                environment = (process / "environ").read_text()
                found += [int(process.name)] * all(mark in environment for mark in marks)
        except OSError:
            continue
    return found


def on_demand_server(port):
    """The id of the server, once it has told its rank that it runs and let go of the pipe."""

    def settled():
        found = on_demand_servers(port)
        return len(found) == 1 and os.readlink(f"/proc/{found[0]}/fd/1") == os.devnull and found[0]

    return wait_for(settled)
