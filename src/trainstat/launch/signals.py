"""Standing in for a child: it gets each of our signals once, and we stop when it does.

A signal may be sent to us alone (`kill`, `docker stop`) or to the child as well (Ctrl-C, `scancel`,
`timeout`). To many programs a second one means "skip the checkpoint".
"""

import os
import select
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from trainstat.launch.witness import Witness
from trainstat.model.ending import WARNINGS
from trainstat.runtime import roster

_CAUGHT = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP),
    # Our own writes cause these, which is no news for the child. Python ignores them.
    *(signal.SIGPIPE, signal.SIGXFSZ),
    # After a real fault, a handler returns to the instruction that faulted, for ever.
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
}
_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_CANCELLED_BY: dict[int, tuple[int, ...]] = {
    signal.SIGCONT: _STOPS,
    **dict.fromkeys(_STOPS, (signal.SIGCONT,)),
}
_ENDS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Forwarder:
    """Catches signals from the moment it is made. Use it on the main thread."""

    def __init__(self) -> None:
        self._ignored = {n for n in _CAUGHT if signal.getsignal(n) is signal.SIG_IGN}
        self._arrivals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)
        self._blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
        self._witness = Witness()
        self._backlog = bytearray()  # signals that have arrived and are not yet dealt with
        self._early = 0  # how many of them came before there was a child
        self._merged: Counter[int] = Counter()  # those that the witness saw as one with an earlier

    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a child with the ignored and blocked signals that this process was given."""

        def restore() -> None:
            for number in _CAUGHT:
                signal.signal(number, self._inherited(number))
            signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)

        # Blocked across the fork, or our handlers could swallow a signal in the child.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        try:
            self._receive(timeout=0)
            self._early = len(self._backlog)
            return subprocess.Popen(command, preexec_fn=restore, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self, child: subprocess.Popen[bytes], resize: Callable[[], bool]) -> int:
        """Pass signals on until the child ends, and return its status."""
        stop = None  # the signal that asked us to stop, until we have
        while True:
            while self._backlog:
                number = self._backlog.pop(0)
                if number in WARNINGS and number not in self._ignored:
                    roster.note_stop(number)
                if number in _STOPS or number == signal.SIGCONT:
                    stop = number if number in _STOPS else None
                # The child may have asked its terminal for the size before we passed that on.
                resized = number == signal.SIGWINCH and resize()
                with suppress(OSError):  # it has ended, or become another user's
                    if self._has_missed(child, number) or resized:
                        os.kill(child.pid, number)
            pid, status = os.waitpid(child.pid, os.WNOHANG | (os.WUNTRACED if stop else 0))
            if pid and not os.WIFSTOPPED(status):
                child.returncode = os.waitstatus_to_exitcode(status)
                return child.returncode
            self._receive(timeout=0 if pid else None)
            if pid and stop and signal.SIGCONT not in self._backlog:
                handler = signal.signal(stop, signal.SIG_DFL)
                signal.raise_signal(stop)  # so that the shell sees its job stop
                signal.signal(stop, handler)

    def release(self) -> None:
        """Let requests to end or stop act on this process again. Other signals were the child's."""
        for number in _CAUGHT - {signal.SIGCHLD}:
            ours = number in _ENDS or number in _STOPS
            signal.signal(number, self._inherited(number) if ours else signal.SIG_IGN)

    def stop(self) -> None:
        self._witness.stop()

    def _inherited(self, number: int) -> signal.Handlers:
        return signal.SIG_IGN if number in self._ignored else signal.SIG_DFL

    def _receive(self, timeout: float | None) -> None:
        if select.select([self._arrivals], [], [], timeout)[0]:
            self._backlog += os.read(self._arrivals, 1 << 16)

    def _has_missed(self, child: subprocess.Popen[bytes], number: int) -> bool:
        """Whether a signal that we got is for the child, and has not reached it."""
        early, self._early = self._early > 0, self._early - 1
        if number == signal.SIGCHLD:
            return False
        to_group = self._witness.saw(number)
        self._receive(timeout=0)
        if to_group:
            # The witness holds one of each signal, so its answer covers the repeats until now.
            self._merged[number] = self._backlog.count(number)
        elif self._merged[number]:
            self._merged[number] -= 1
            to_group = True
        if any(later in self._backlog for later in _CANCELLED_BY.get(number, ())):
            return False  # the witness has forgotten it, and so would the child
        return early or not (to_group and os.getpgid(child.pid) == os.getpgrp())
