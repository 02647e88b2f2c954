"""What the wrappers of a step tell the count of FLOPs. A fault in it stops the count alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainstat.fold.events import BackwardEnded, RunsOn
from trainstat.integrations.torch.flops import nodes
from trainstat.integrations.torch.flops.counter import Counter, Model
from trainstat.integrations.torch.flops.memory import Signature
from trainstat.integrations.torch.flops.watch import Watch, here, is_looking
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.patching.dynamo import has_compiled
from trainstat.integrations.torch.patching.private import in_backward_pass
from trainstat.integrations.torch.patching.probe import Args, Kwargs, Probe
from trainstat.model.phases import FORWARD
from trainstat.runtime import clock, process
from trainstat.tracking import threads
from trainstat.tracking.threads import Thread, local

IN_CUDA_GRAPH = "a CUDA graph hides its kernels"

_counters: dict[Thread, Counter] = {}


def _forget(thread: Thread) -> None:
    _counters.pop(thread, None)


threads.on_end.append(_forget)


def reset() -> None:
    _counters.clear()
    here.watch.reset()


def _counting(action: Callable[..., Any]) -> Callable[..., Any]:
    """Passes the thread's counter first."""

    @functools.wraps(action)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        thread = local.thread
        counter = _counters.get(thread) or _counters.setdefault(thread, Counter(thread))
        try:
            return None if counter.why_stopped else action(counter, *args, **kwargs)
        except Exception as error:  # noqa: BLE001
            process.raise_if_from_signal_handler(error)
            counter.stop(f"counting failed with torch {torch.__version__}: {error!r}")
            return None

    return guarded


module_ended = _counting(Counter.module_ended)
backward_began = _counting(Counter.backward_began)
pass_ended = _counting(Counter.pass_ended)
nearly_missed = _counting(Counter.nearly_missed)
_poll, _check = _counting(Counter.poll), _counting(Counter.check)


@_counting
def module_began(counter: Counter, model: Model, args: Args, kwargs: Kwargs) -> None:
    if not (probes.channels and (model.has_weights or counter.thread.learns)):
        return  # a transform in a loader's worker, say
    counter.module_began(model, args, kwargs)
    if counter.watch.is_open and has_compiled():
        counter.thread.curious = True
        layer_began(args[0], args[1:])


def layer_began(module: Any, args: Args) -> None:
    """Where Dynamo gives up, products are known only from the autograd graph."""
    if (watch := here.watch).in_compiled and watch.is_open and _multiplies(module):
        tensors = [*module.parameters(), *(x for x in args if isinstance(x, Tensor))]
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            watch.cannot(f"a frozen {type(module).__name__} runs uncompiled in compiled code")


def _multiplies(module: Any) -> bool:
    kinds = nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention
    return isinstance(module, kinds)


@_counting
def graph_began(counter: Counter, graph: Any, args: Args) -> Any:
    """A compiled graph that runs outside any module is a call of its own, which is returned."""
    if probes.is_traced():
        return None
    thread, watch, call = counter.thread, counter.watch, None
    run = nodes.Run(graph, graph.sizes(args))
    is_update = thread.stepping and not torch.is_grad_enabled() and graph.weight is None
    if graph.multiplies and not (thread.inside or is_update) and in_backward_pass() == -1:
        owner = graph.serial if graph.weight is None else -id(args[graph.weight])
        call = counter.began(Signature(graph.serial, run.sizes), owner)
    if watch.is_open and (call or thread.inside == FORWARD):
        run.count(watch, backward=False)
    watch.graph = run
    watch.update()
    return call


@_counting
def graph_ended(counter: Counter, call: Any) -> None:
    counter.watch.graph = None
    counter.watch.update()
    if call:
        counter.ended(call)


def nested_backward_began(roots: Any) -> None:
    """Reentrant checkpointing has made a new graph, which goes away with its hooks."""
    if (watch := Watch.backward) and not probes.is_traced():
        try:
            nodes.prepare(watch, roots, finds_unseen=False)
        except Exception as error:  # noqa: BLE001
            watch.fail(error)


@_counting
def backward_ended(counter: Counter, began: Any, *, trains: bool, failed: bool) -> Any:
    if trains and counter.watch.kinds:
        _name_device(counter.thread, *counter.watch.take_kind())
    if _poll not in threads.pollers:
        threads.pollers.append(_poll)
    return counter.backward_ended(began, trains=trains, failed=failed)


def job_ended() -> str | None:
    """Returns why there is no count, if that is known."""
    counter = _counters.get(local.thread)
    if counter and not counter.why_stopped and (why := counter.job_ended()):
        probes.record(BackwardEnded(clock.monotonic(), counter.thread.serial, why))
    return why_stopped(local.thread)


def why_stopped(thread: Thread) -> str | None:
    return counter.why_stopped if (counter := _counters.get(thread)) else None


@_counting
def replayed(counter: Counter) -> None:
    if is_looking():
        counter.watch.cannot(IN_CUDA_GRAPH)


@probes.declare("changes of what is trained", "torch")
def _changes(probe: Probe, _: object) -> None:
    probe.wrap(nn.Module, "eval", lambda *_: setattr(local.thread, "is_usual", False))
    probe.wrap(torch.optim.Optimizer, "add_param_group", lambda *_: _check())


def _name_device(thread: Thread, dtype: torch.dtype, is_cudnn: bool) -> None:
    if thread.device and thread.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(thread.device)
        name = str(dtype).removeprefix("torch.").partition("_")[0]
        if name == "float32" and _allows_tf32(is_cudnn=is_cudnn) and gpu.major >= 8:
            name = "tf32"
        probes.record(RunsOn(clock.monotonic(), thread.serial, gpu.name, name))


def _allows_tf32(*, is_cudnn: bool) -> bool:
    backends: Any = torch.backends
    owner = backends.cudnn if is_cudnn else backends.cuda.matmul
    # The old name raises once a program has used the new one.
    precision = getattr(getattr(owner, "conv", owner), "fp32_precision", None)
    return bool(owner.allow_tf32 if precision is None else precision == "tf32")
