"""Our own lines on stderr. A reader that has stalled must not keep us from stopping the job."""

import sys
import threading
from contextlib import suppress
from queue import SimpleQueue


class Printer:
    def __init__(self) -> None:
        self._texts: SimpleQueue[str | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="trainstat-print", daemon=True)
        with suppress(RuntimeError):  # out of threads: `finish` then prints it all
            self._thread.start()

    def say(self, text: str) -> None:
        self._texts.put(text)

    def finish(self) -> None:
        self._texts.put(None)
        self._thread.join() if self._thread.ident else self._run()

    def _run(self) -> None:
        while (text := self._texts.get()) is not None:
            if sys.stderr:
                with suppress(OSError, ValueError):  # nobody reads it any more
                    sys.stderr.write(text + "\n")
                    sys.stderr.flush()
