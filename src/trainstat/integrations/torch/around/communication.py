"""Waiting for other ranks, and the life of a process group."""

import sys
from contextlib import suppress
from typing import Any

import torch

from trainstat.integrations.torch.patching.probe import RAISED, After, Args, Before, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import acting_for, as_phase, declare, monitors
from trainstat.integrations.torch.polls.collectives import turn_recorder_on
from trainstat.integrations.torch.polls.device import follower
from trainstat.model.phases import COMMUNICATION, DATA
from trainstat.runtime import account, launcher
from trainstat.tracking.collectives import collectives
from trainstat.tracking.threads import local

# Within these, NCCL queues a blocking collective on the caller's stream. No `wait` follows.
_COLLECTIVES = {
    "all_reduce": ("allreduce",),
    "all_gather": ("allgather", "_allgather_base", "all_gather_single"),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter", "barrier")},
    "monitored_barrier": ("monitored_barrier",),
}
# FSDP queues its collectives on streams of its own, and makes the step's stream wait for those.
_uses_side_streams = False


@declare("waiting for other ranks", "torch.distributed")
def _waits(probe: Probe, distributed: Any) -> None:
    if not distributed.is_available():
        return
    waiting = as_phase(COMMUNICATION, _note_stream)
    probe.wrap_native(distributed.Work, "wait", *waiting)
    for name, methods in _COLLECTIVES.items():
        for method in methods:
            if method in vars(distributed.ProcessGroup):
                probe.wrap_native(distributed.ProcessGroup, method, *_as_collective(name))
    for name in ("send", "recv"):
        probe.wrap_native(distributed.ProcessGroup, name, *as_phase(COMMUNICATION, _note_pipeline))
    # DDP's own, which wait in C++.
    probe.wrap(distributed, "_broadcast_coalesced", *_as_collective("DDP's broadcast"))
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


def _as_collective(name: str) -> tuple[Before, After]:
    def note(args: Args, kwargs: Kwargs) -> bool:
        with suppress(AttributeError, IndexError, RuntimeError):  # a group made by hand has no name
            collectives.entered(acting_for(), args[0].group_name, name)
        return _note_stream(args, kwargs)

    return as_phase(COMMUNICATION, note)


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
        collectives.begin(local.thread)
        for monitor in monitors:
            monitor.trains()
            if monitor.finds_loops:
                turn_recorder_on()
        return True

    def leaving(args: Args, kwargs: Kwargs) -> None:
        # Called from `finally` after a crash, this makes the peers fail, perhaps long before this
        # process ends. So the failure is dated now, which keeps it the first.
        account.failing(sys.exc_info()[1])
        launcher.leaves_group()

    enter, leave = as_phase(COMMUNICATION)

    def made(thread: Any, result: Any) -> None:
        leave(thread, result)
        if result is not RAISED and isinstance(result[0], distributed.ProcessGroup):  # a member
            collectives.joined(result[0].group_name)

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
        probe.wrap(c10d, "_new_process_group_helper", enter, made)


@declare("uneven inputs", "torch.distributed.algorithms.join")
def _join(probe: Probe, module: Any) -> None:
    """A rank that has run out matches its peers' collectives by other calls."""
    probe.wrap(module, "Join.__enter__", lambda args, kwargs: collectives.begin(None))
