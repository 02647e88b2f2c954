"""The statuses of failed ranks, as their launcher learns them.

Before Linux 6.15, another process can read a status only until the parent has.
"""

import os
from typing import Any

from trainstat.integrations.torch.patching.probe import Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import declare
from trainstat.model.ending import of_status
from trainstat.runtime import clock


def _tell(pid: int | None, status: int | None) -> None:
    if os.name == "posix" and pid and status:
        from trainstat.node import notes

        notes.add_status({}, pid, of_status(status, clock.wall()))


@declare("the statuses of torchrun's ranks", "torch.distributed.elastic.multiprocessing.errors")
def _torchrun(probe: Probe, module: Any) -> None:
    def failed(args: Args, kwargs: Kwargs) -> None:
        _tell(args[0].pid, args[0].exitcode)

    probe.wrap(module, "ProcessFailure.__post_init__", failed)


@declare("the statuses of spawned ranks", "torch.multiprocessing.spawn")
def _spawn(probe: Probe, module: Any) -> None:
    def failed(args: Args, kwargs: Kwargs) -> None:
        _tell(kwargs.get("error_pid"), kwargs.get("exit_code"))

    probe.wrap(module, "ProcessExitedException.__init__", failed)
