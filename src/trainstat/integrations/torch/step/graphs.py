"""CUDA graphs. A capture runs nothing, and a replay runs all that was captured, unseen."""

import weakref
from typing import Any

from msgspec import Struct

from trainstat.fold.events import Backward, BackwardEnded, Updated
from trainstat.integrations.torch.flops import passes
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.patching.private import in_backward_pass
from trainstat.integrations.torch.patching.probe import RAISED, Args, Kwargs, Probe
from trainstat.integrations.torch.patching.probes import channels, declare, record
from trainstat.integrations.torch.polls.device import follower
from trainstat.integrations.torch.step import losses
from trainstat.model.phases import COMPILE, CUDA_GRAPH
from trainstat.runtime import clock
from trainstat.tracking import cuda_events
from trainstat.tracking.threads import Thread, local


class Contents(Struct):
    """The parts of a training step that a graph holds."""

    thread: Thread
    inside: str | None  # the thread's, before the capture
    losses: list[Any] = []  # for each backward pass, the tensor that a replay writes, or None
    optimizers: dict[int, None] = {}  # their serial numbers


capture: Contents | None = None
_contents: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()


@declare("CUDA graphs", "torch.cuda.graphs")
def _graphs(probe: Probe, module: Any) -> None:
    def began(args: Args, kwargs: Kwargs) -> bool:
        global capture
        thread = probes.acting_for()
        thread.enter(COMPILE, channels)
        cuda_events.set_capturing(True)
        capture = _contents[args[0]] = Contents(thread, thread.inside)
        thread.inside = COMPILE
        return True

    def ended(*_: object) -> None:
        global capture
        cuda_events.set_capturing(False)
        if (contents := capture) is not None:
            capture, contents.thread.inside = None, contents.inside
            contents.thread.leave(COMPILE, channels)

    def ended_if_failed(_: object, result: object) -> None:
        if result is RAISED:
            ended()

    probe.wrap(module, "CUDAGraph.capture_begin", began, ended_if_failed)
    probe.wrap(module, "CUDAGraph.capture_end", lambda *_: True, ended)
    probe.wrap(module, "CUDAGraph.replay", _replaying, _replayed)
    probe.on_removal(ended)


def _replaying(args: Args, kwargs: Kwargs) -> tuple[Thread, Contents] | None:
    """A replay within a pass, as `torch.compile` makes them, is a part of that pass."""
    thread, contents = local.thread, _contents.get(args[0])
    passes.replayed()
    if contents is None or thread.inside or thread.stepping or in_backward_pass() != -1:
        return None
    if contents.losses and thread.device and thread.mark:
        follower.follow(thread, thread.device)
    thread.enter(CUDA_GRAPH, channels)
    return thread, contents


def _replayed(token: tuple[Thread, Contents], result: object) -> None:
    thread, contents = token
    thread.leave(CUDA_GRAPH, channels, failed=result is RAISED)
    if result is RAISED:
        return
    now = clock.monotonic()
    for loss in contents.losses:
        record(Backward(now, thread.serial, *(() if loss is None else losses.read(loss))))
        record(BackwardEnded(now, thread.serial, passes.IN_CUDA_GRAPH))
    for optimizer in contents.optimizers:
        record(Updated(now, thread.serial, optimizer))
    if now >= thread.next_poll:
        thread.poll(now)
