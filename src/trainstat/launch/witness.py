"""Telling a signal that was sent to our process group from one that was sent to us alone.

Nothing in a signal says which it was. So an idle process stands in the group with all signals
blocked: if one is pending there, it was not sent to us alone.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

# It waits a moment for senders that signal a job's processes one by one, as `scancel` does.
_PROGRAM = """
import os, signal, time
while number := os.read(0, 1):
    if number[0] not in signal.sigpending():
        time.sleep(0.05)
    seen = number[0] in signal.sigpending() and signal.sigwait(number)
    os.write(1, b"y" if seen else b"n")
"""


class Witness:
    def __init__(self) -> None:
        self._process = _start()

    def saw(self, number: int) -> bool:
        """Whether the group got this signal, once or more, since it was last asked about."""
        process = self._process
        with suppress(OSError):
            if process and process.stdin and process.stdout:
                if not os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED)[0]:
                    process.stdin.write(bytes([number]))
                    return process.stdout.read(1) == b"y"
                self.stop()  # someone has stopped or killed it, so it would never answer
                self._process = _start()
        return False

    def stop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()


def _start() -> subprocess.Popen[bytes] | None:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a child inherits it
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    except OSError:
        return None  # then every signal is passed on
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
