"""`torch.compile` at work. Dynamo's own callbacks would be dropped by `torch.compiler.reset`."""

from typing import Any

from trainstat.integrations.torch.patching import Probe
from trainstat.integrations.torch.probes import as_phase, declare, thread
from trainstat.tracking.timeline import COMPILE


@declare("time spent compiling", "torch._dynamo.callback")
def _dynamo(probe: Probe, module: Any) -> None:
    enter, leave = as_phase(COMPILE)
    interrupted: list[str | None] = []

    def began(*_: Any) -> None:
        interrupted.append(thread.inside)
        thread.inside = COMPILE
        enter((), {})

    def ended(*_: Any) -> None:
        if interrupted:
            thread.inside = interrupted.pop()
            leave(None, None)

    probe.wrap(module, "CompilationCallbackHandler.run_start_callbacks", began)
    probe.wrap(module, "CompilationCallbackHandler.run_end_callbacks", ended)
