"""Copying a child's output to ours, unchanged and at once."""

import fcntl
import os
import select
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from trainstat.store.faults import log

_CHUNK = 1 << 16
_TICK = 0.1
# Once the child has ended: the most that is waited for, and read, from what it left running.
_GRACE_SECONDS = 0.25
_GRACE_BYTES = 2 << 20  # more than a pipe can hold


class Relay:
    """Gives the child `inlet` in place of our descriptor `target`, and shows each read to `tap`."""

    def __init__(self, target: int, tap: Callable[[bytes], None]) -> None:
        self._target, self._tap = target, tap
        self._terminal = os.isatty(target)
        self._outlet, self.inlet = self._open()
        self.lost_output = False
        self._child_ended = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.resize()

    def start(self) -> None:
        os.close(self.inlet)
        self._thread.start()

    def resize(self) -> bool:
        """Give the child's terminal the size of ours. False if there is none."""
        if self._terminal:
            with suppress(OSError):
                size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, size)
        return self._terminal

    def child_ended(self) -> None:
        self._child_ended = True

    def join(self) -> None:
        self._thread.join()

    def _open(self) -> tuple[int, int]:
        # On a terminal, programs colour their output, draw progress bars and flush each line.
        if self._terminal:
            with suppress(OSError):
                outlet, inlet = os.openpty()
                modes = termios.tcgetattr(inlet)
                modes[1] &= ~termios.OPOST  # our own terminal turns LF into CRLF
                termios.tcsetattr(inlet, termios.TCSANOW, modes)
                return outlet, inlet
        return os.pipe()

    def _run(self) -> None:
        try:
            if self._copy():
                # Closing the pipe would kill whatever the child left running, at its next write.
                with suppress(OSError):
                    subprocess.Popen(
                        ["cat"], stdin=self._outlet, stdout=self._target, stderr=subprocess.DEVNULL
                    )
        finally:
            self._terminal = False
            os.close(self._outlet)

    def _copy(self) -> bool:
        """Copy all that the child writes. Return whether something else still holds its end."""
        seconds, size = _GRACE_SECONDS, _GRACE_BYTES
        while size > 0:
            ended = self._child_ended
            if not select.select([self._outlet], [], [], 0)[0]:
                if seconds <= 0:
                    break
                began = time.monotonic()
                select.select([self._outlet], [], [], _TICK)
                seconds -= time.monotonic() - began if ended else 0
                continue
            try:
                data = os.read(self._outlet, _CHUNK)
            except OSError:  # how a terminal says that its other end is closed
                return False
            wanted = self._write(data)
            self._tap(data)
            if not (data and wanted):
                return False
            size -= len(data) if ended else 0
        return True

    def _write(self, data: bytes) -> bool:
        """False if our reader has left, which the child must then find out as it would have."""
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except ConnectionError:
                return False
            except OSError as error:  # a full disk or a lost terminal is no reason to kill a job
                if not self.lost_output:
                    log.warning("trainstat: cannot write the program's output: %s", error.strerror)
                self.lost_output = True
                break
        return True
