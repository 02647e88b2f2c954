"""The command of `--on-finding`. Whatever becomes of it, the job goes on."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from trainstat.model.finding import Finding

SECONDS, LAST_SECONDS = 60.0, 10.0  # that it may take, and that it may take once the job is over
_AT_ONCE = 4


class Handler:
    def __init__(
        self, command: str | None, environment: dict[str, str], say: Callable[[str], None]
    ) -> None:
        self._command, self._environment, self._say = command, environment, say
        self._turns = threading.Semaphore(_AT_ONCE)
        self._threads: list[threading.Thread] = []
        self._deadline = float("inf")

    def handle(self, finding: Finding) -> None:
        if self._command:
            thread = threading.Thread(target=self._run, args=(self._command, finding), daemon=True)
            with suppress(RuntimeError):  # out of threads
                thread.start()
                self._threads = [each for each in self._threads if each.is_alive()] + [thread]

    def finish(self) -> None:
        self._deadline = time.monotonic() + LAST_SECONDS
        for thread in self._threads:
            thread.join(max(self._deadline + 1 - time.monotonic(), 0))

    def _run(self, command: str, finding: Finding) -> None:
        try:
            with self._turns:
                problem = self._outcome(command, msgspec.json.encode(finding) + b"\n")
        except (OSError, RuntimeError) as error:
            problem = f"could not be run: {error}"
        if problem:
            self._say(f"trainstat: the command of --on-finding {problem}")

    def _outcome(self, command: str, line: bytes) -> str | None:
        """In a session of its own, it can signal neither the job nor take its terminal."""
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=2,  # stdout is the job's
            env=self._environment,
            start_new_session=True,
        )
        talk = threading.Thread(target=process.communicate, args=(line,), daemon=True)
        talk.start()
        due = time.monotonic() + SECONDS
        while talk.is_alive() and time.monotonic() < min(due, self._deadline):
            talk.join(0.2)
        if process.poll() is not None:
            return f"ended with status {process.returncode}" if process.returncode else None
        os.killpg(process.pid, signal.SIGKILL)
        return "took too long, and was killed"
