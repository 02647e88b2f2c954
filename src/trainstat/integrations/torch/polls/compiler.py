"""Compilations by `torch.compile`, read from the timings that Dynamo keeps.

Its callbacks need Dynamo imported, which takes seconds, and `torch.compiler.reset` drops them.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress

from trainstat import catalog
from trainstat.model.values import Changes

# The suffixes of Dynamo's timings for a frame, and for its backward graph, compiled when first run.
_FRAME, _BACKWARD = ".compile_inner", "backward._backward_impl"


class Compiler:
    def __init__(self) -> None:
        self._counted: dict[str, tuple[list[float], int]] = {}
        with suppress(Exception):  # it is reported when it happens again
            list(self.read())  # leave out what was compiled before now

    def read(self) -> Iterator[tuple[str, Changes]]:
        dynamo = sys.modules.get("torch._dynamo.utils")
        if dynamo is None or getattr(dynamo.__spec__, "_initializing", False):
            return
        has_compiled = dynamo.counters.get("stats", {}).get("unique_graphs")
        timings = dynamo.compilation_time_metrics.copy()
        if not any(key.endswith(_FRAME) for key in timings):
            if has_compiled and timings:
                raise LookupError(f"Dynamo has no timing named *{_FRAME}")
            return
        runs, seconds = 0, 0.0
        for key, durations in timings.items():
            if key.endswith((_FRAME, _BACKWARD)):
                source, counted = self._counted.get(key, (None, 0))
                counted = counted if source is durations else 0
                new = durations[counted:]
                self._counted[key] = durations, counted + len(new)
                runs += len(new) if key.endswith(_FRAME) else 0
                seconds += sum(new)
        yield "default", {catalog.COMPILE_RUNS: runs, catalog.COMPILE_SECONDS: seconds}
