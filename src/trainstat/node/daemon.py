"""The server process that a rank starts on demand: how it is launched, and its entry point."""

import importlib.util
import os
import posix
import sys
from contextlib import closing, suppress

import msgspec
import prometheus_client

from trainstat.node import reaper, vigil
from trainstat.node.server import NodeServer
from trainstat.runtime import forks, threads
from trainstat.runtime.config import Endpoint
from trainstat.runtime.descriptors import Descriptor

# With -S, a bare environment and no working directory on the path, no sitecustomize, .pth file or
# module of the job's can run. Our packages come after the standard library. In its own session it
# is out of reach of Ctrl-C, and of torchrun's signal to the group. It forks at once, so that the
# server is no child of the job, for `os.wait` to find.
_CODE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[2:]]; "
    "import os; os.setsid(); os.chdir('/'); os.fork() and os._exit(0); "
    "os.closerange(5, 2**16); "
    "from trainstat.node.daemon import serve; serve()"
)
_LISTENER, _LOCK = 3, 4
_KEPT = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_SETTINGS = "_TRAINSTAT_SETTINGS"  # the environment, since a command line is public


def can_launch() -> bool:
    """False if the server would be our child, or if `sys.executable` would run the job again.

    The latter happens in a frozen or embedding program.
    """
    name = os.path.basename(sys.executable or "").lower()
    is_python = name.startswith(("python", "pypy")) and not getattr(sys, "frozen", False)
    return is_python and not reaper.is_this_process()


def launch(endpoint: Endpoint, listener: Descriptor, lock: Descriptor) -> Descriptor:
    """Hand over the port. Returns a pipe that gives a byte once the server runs, or else ends."""
    packages = (
        os.path.dirname(os.path.dirname(__file__)),
        *msgspec.__path__,
        *prometheus_client.__path__,
    )
    if (nvml := importlib.util.find_spec("pynvml")) and nvml.origin:
        packages += (nvml.origin,)
    folders = dict.fromkeys(os.path.abspath(f"{package}/..") for package in packages)
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
    stays = vigil.SECONDS if endpoint.linger is None and vigil.is_harmless() else 0.0
    environment[_SETTINGS] = msgspec.json.encode((endpoint, stays)).decode()
    with forks.postponed():
        answer, stdout = map(Descriptor, os.pipe())
    try:
        with closing(stdout):
            os.set_blocking(answer.fileno(), False)
            # Not `subprocess` or `os`: gevent's versions of them work on the main thread only.
            launcher = posix.posix_spawn(
                sys.executable,
                [sys.executable, "-S", "-c", _CODE, str(os.getpid()), *folders],
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, stdout.fileno(), 1),
                    (os.POSIX_SPAWN_DUP2, listener.fileno(), _LISTENER),
                    (os.POSIX_SPAWN_DUP2, lock.fileno(), _LOCK),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
            )
    except BaseException:
        answer.close()
        raise
    with suppress(RuntimeError):  # no thread to be had
        threads.start(lambda: _reap(launcher), "trainstat-launch")(1)  # it takes about 10 ms
    return answer


def _reap(launcher: int) -> None:
    with suppress(ChildProcessError):  # the job ignores SIGCHLD, or was quicker
        posix.waitpid(launcher, 0)


def serve() -> None:
    endpoint, stays = msgspec.json.decode(os.environ[_SETTINGS], type=tuple[Endpoint, float])
    rank = int(sys.argv[1])
    server = NodeServer(endpoint, Descriptor(_LISTENER), Descriptor(_LOCK), vigil=stays)
    with suppress(BrokenPipeError):  # a short job is gone by now
        os.write(1, b"!")
    os.dup2(2, 1)
    # Lingering must not keep the job's container or supervisor from ending.
    server.run(until=lambda: _has_ended(rank) and reaper.waits_only_for_us())


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return True
    return False
