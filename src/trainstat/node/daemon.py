"""The server process that a rank starts on demand: how it is launched, and its entry point."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from io import FileIO

import msgspec
import prometheus_client

from trainstat.node.server import NodeServer
from trainstat.runtime import descriptors
from trainstat.runtime.config import Endpoint

# It forks at once, so that the server is no child of the job, for `os.wait` to find. With -S, a
# bare environment and no working directory on the path, no sitecustomize, .pth file or module of
# the job's can run. Our packages come after the standard library.
_CODE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[3:]]; "
    "import os; os.fork() and os._exit(0); "
    "from trainstat.node.daemon import serve; serve()"
)
_KEPT = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_SETTINGS = "_TRAINSTAT_SETTINGS"  # the environment, since a command line is public


def can_launch() -> bool:
    """False in a frozen or embedding program, where `sys.executable` would run the job again."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith(("python", "pypy")) and not getattr(sys, "frozen", False)


def launch(endpoint: Endpoint, listener: socket.socket, lock: FileIO) -> FileIO:
    """Hand over the port. Returns a pipe that gives a byte once the server runs, or else ends."""
    passed = listener.fileno(), lock.fileno()
    packages = (
        os.path.dirname(os.path.dirname(__file__)),
        *msgspec.__path__,
        *prometheus_client.__path__,
    )
    folders = dict.fromkeys(os.path.abspath(f"{package}/..") for package in packages)
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
    environment[_SETTINGS] = msgspec.json.encode(endpoint).decode()
    launcher = subprocess.Popen(
        [sys.executable, "-S", "-c", _CODE, *map(str, passed), *folders],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        bufsize=0,
        stderr=subprocess.DEVNULL,
        pass_fds=passed,
        cwd="/",
        env=environment,
        start_new_session=True,  # out of reach of Ctrl-C, and of torchrun's signal to the group
    )
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(1)  # it takes about 10 ms
    assert isinstance(launcher.stdout, FileIO)
    os.set_blocking(launcher.stdout.fileno(), False)
    return descriptors.not_inherited(launcher.stdout)


def serve() -> None:
    endpoint = msgspec.json.decode(os.environ[_SETTINGS], type=Endpoint)
    listener, lock = map(int, sys.argv[1:3])
    server = NodeServer(endpoint, socket.socket(fileno=listener), FileIO(lock, "a+"))
    with suppress(BrokenPipeError):  # a short job is gone by now
        os.write(1, b"!")
    os.dup2(2, 1)
    server.run()
