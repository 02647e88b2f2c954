"""Passing signals on to a child, so that it gets each one once."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_FORWARDED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)

# A signal may be sent to us alone (`kill`, `docker stop`) or to the child as well (Ctrl-C,
# `scancel`, `timeout`), and nothing in it says which. To many programs a second one means "skip
# the checkpoint". So an idle process stands in our group with these signals blocked: if one is
# pending there, it was not sent to us alone.
_WITNESS = """
import os, signal, time
while number := os.read(0, 1):
    if number[0] not in signal.sigpending():
        time.sleep(0.05)
    seen = number[0] in signal.sigpending() and signal.sigwait(number)
    os.write(1, b"y" if seen else b"n")
"""


class Forwarder:
    """Catches signals from the moment it is made. Make it on the main thread, before the child."""

    def __init__(self) -> None:
        # What we were told to ignore (`nohup`) stays ignored, and the child inherits that.
        self._caught = [n for n in _FORWARDED if signal.getsignal(n) is not signal.SIG_IGN]
        self._arrivals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in (*self._caught, signal.SIGWINCH):
            signal.signal(number, lambda *_: None)
        self._witness = _start_witness()

    def start(self, child: subprocess.Popen[bytes], resize: Callable[[], bool]) -> None:
        threading.Thread(target=self._forward, args=(child, resize), daemon=True).start()

    def stop(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.wait()

    def release(self) -> None:
        """Let signals end this process again."""
        for number in self._caught:
            signal.signal(number, signal.SIG_DFL)

    def _forward(self, child: subprocess.Popen[bytes], resize: Callable[[], bool]) -> None:
        while True:
            number = os.read(self._arrivals, 1)[0]
            with suppress(OSError):  # the child has ended
                if number == signal.SIGWINCH:
                    if resize():  # it may have asked its terminal before we told that
                        child.send_signal(number)
                elif not (self._witnessed(number) and os.getpgid(child.pid) == os.getpgrp()):
                    child.send_signal(number)

    def _witnessed(self, number: int) -> bool:
        with suppress(OSError):
            if self._witness and self._witness.stdin and self._witness.stdout:
                self._witness.stdin.write(bytes([number]))
                return self._witness.stdout.read(1) == b"y"
        return False


def _start_witness() -> subprocess.Popen[bytes] | None:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # a child inherits it
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    except OSError:
        return None  # then every signal is passed on
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
