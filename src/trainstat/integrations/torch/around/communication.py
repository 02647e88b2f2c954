"""Waiting for other ranks, and the life of a process group."""

import sys
from typing import Any

import torch

from trainstat.integrations.torch.patching.probe import Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import acting_for, as_phase, declare, monitors
from trainstat.integrations.torch.polls import collectives
from trainstat.integrations.torch.polls.device import follower
from trainstat.model.phases import COMMUNICATION, DATA
from trainstat.runtime import account, launcher

# Within these, NCCL queues a blocking collective on the caller's stream. No `wait` follows.
_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "gather", "scatter"),
    *("alltoall", "alltoall_base", "all_to_all_single", "barrier", "monitored_barrier"),
)
# FSDP queues its collectives on streams of its own, and makes the step's stream wait for those.
_uses_side_streams = False


@declare("waiting for other ranks", "torch.distributed")
def _collectives(probe: Probe, distributed: Any) -> None:
    if not distributed.is_available():
        return
    waiting = as_phase(COMMUNICATION, _note_stream)
    probe.wrap_native(distributed.Work, "wait", *waiting)
    for name in _COLLECTIVES:
        if name in vars(distributed.ProcessGroup):
            in_group = as_phase(COMMUNICATION, _note_group)
            probe.wrap_native(distributed.ProcessGroup, name, *in_group)
    for name in ("send", "recv"):
        probe.wrap_native(distributed.ProcessGroup, name, *as_phase(COMMUNICATION, _note_pipeline))
    # DDP's own, which wait in C++.
    probe.wrap(distributed, "_broadcast_coalesced", *waiting)
    probe.wrap(distributed, "_verify_params_across_processes", *waiting)


@declare("waiting for collectives on other streams", "torch.cuda.streams")
def _streams(probe: Probe, module: Any) -> None:
    def is_for_collective(args: Args, kwargs: Kwargs) -> bool:
        # In `data`, the wait is for a copy.
        return _uses_side_streams and args[0] == follower.stream and acting_for().inside != DATA

    probe.wrap(module, "Stream.wait_event", *as_phase(COMMUNICATION, is_for_collective))


def _note_stream(args: Args, kwargs: Kwargs) -> bool:
    global _uses_side_streams
    if not _uses_side_streams and (stream := follower.stream) and acting_for().mark:
        _uses_side_streams = torch.cuda.current_stream(stream.device) != stream
    return True


def _note_group(args: Args, kwargs: Kwargs) -> bool:
    for monitor in monitors:
        try:
            monitor.log.group = args[0].group_name
        except RuntimeError:  # one that was made by hand has no name
            monitor.log.group = None
    return _note_stream(args, kwargs)


def _note_pipeline(args: Args, kwargs: Kwargs) -> bool:
    for monitor in monitors:
        monitor.log.pipelined = True
    return True


@declare("waiting in DTensor's collectives", "torch.distributed._functional_collectives")
def _functional(probe: Probe, module: Any) -> None:
    probe.wrap(module, "AsyncCollectiveTensor.trigger_wait", *as_phase(COMMUNICATION))
    probe.wrap(module, "AsyncCollectiveTensor.wait", *as_phase(COMMUNICATION))


@declare("process groups", "torch.distributed")
def _groups(probe: Probe, distributed: Any) -> None:
    def joining(args: Args, kwargs: Kwargs) -> bool:
        launcher.joins_group()
        for monitor in monitors:
            monitor.trains()
            if monitor.finds_loops:
                collectives.turn_recorder_on()
        return True

    def leaving(args: Args, kwargs: Kwargs) -> None:
        # Called from `finally` after a crash, this makes the peers fail, perhaps long before this
        # process ends. So the failure is dated now, which keeps it the first.
        account.failing(sys.exc_info()[1])
        launcher.leaves_group()

    if distributed.is_available():
        c10d = distributed.distributed_c10d
        for name, halves in (
            ("init_process_group", as_phase(COMMUNICATION, joining)),
            ("destroy_process_group", (leaving, None)),
        ):
            wrapper = probe.wrapper(getattr(c10d, name), *halves)
            probe.replace(c10d, name, wrapper)
            probe.replace(distributed, name, wrapper)
        # Beneath `new_group`, which waits until all members have come.
        probe.wrap(c10d, "_new_process_group_helper", *as_phase(COMMUNICATION))
