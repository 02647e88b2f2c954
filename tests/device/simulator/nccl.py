"""The backend "nccl" (torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp).

Groups are real `ProcessGroup`s, whose operators are taken over in the dispatcher. No data travels,
since the host would have to wait for it: results are as if every rank had this rank's values.
"""

import functools
from datetime import timedelta
from types import SimpleNamespace

import torch
from torch._C import _distributed_c10d as native
from torch.autograd import Variable
from torch.distributed import distributed_c10d as c10d

from . import rules, tensors, timeline, watchdog
from .peers import Communicator
from .rules import thread

_LATENCY = 0.0002
_library = torch.library.Library("c10d", "IMPL")
_groups = {}  # by name
_futures = []  # the works whose futures this backward pass has taken


class Work(native.Work):
    def __init__(self, operation, outputs, blocks_host):
        super().__init__()
        self._operation, self._outputs, self._blocks_host = operation, outputs, blocks_host

    def wait(self, timeout=None):
        """WorkNCCL::wait blocks the current stream. The host waits only in a barrier."""
        rules.call()
        thread.stream.wait_for(self._operation)
        if self._blocks_host:
            rules.synchronise(queue=thread.stream)
        return True

    def get_future(self):
        """It is complete at once, and to wait for it blocks the current stream.

        DDP does so in Reducer::finalize_backward, which it queues right after its last bucket.
        """
        if torch._C._current_graph_task_id() == -1:
            self.wait()
        else:
            _futures.append(self)
            Variable._execution_engine.queue_callback(self._wait_for_all_if_last)
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def _wait_for_all_if_last(self):
        if _futures[-1] is self:
            while _futures:
                _futures.pop(0).wait()


class _Disguise(native.ProcessGroup):
    """A work that has been through C++ is of the plain type `Work`, as NCCL's are."""

    def __init__(self, work):
        super().__init__(0, 1)
        self._work = work

    def barrier(self, options):
        return self._work


class Group:
    def __init__(self, store, rank, size, options):
        self.store, self.rank, self.size = store, rank, size
        self.collectives = self.transfers = 0  # seqCollective_ and seqP2P_
        self.communicators = {}
        ranks = options.global_ranks_in_group or list(range(size))
        timeout = options._timeout.total_seconds()
        self.watchdog = watchdog.Watchdog(options.group_name, ranks, timeout)

    def launch(self, peer, is_async):
        """ProcessGroupNCCL::collective, or pointToPoint, whose pairs have streams of their own."""
        rules.call()
        members = tuple(range(self.size) if peer is None else sorted((self.rank, peer)))
        if (name := f"{peer is None}{members}") not in self.communicators:
            rank = members.index(self.rank)
            self.communicators[name] = Communicator(self.store, name, rank, len(members))
        communicator, stream = self.communicators[name], thread.stream
        self.collectives += peer is None
        self.transfers += peer is not None
        if is_async and not stream.capture:  # a blocking one runs on the current stream
            communicator.stream.wait_for(stream.mark())
            stream = communicator.stream
        operation = timeline.Operation(_LATENCY, communicator.last, communicator.meet)
        stream.launch(operation)
        if stream.capture:  # "Note [cuda graph capture and workEnqueue]"
            return None
        communicator.last = operation
        self.watchdog.enqueue(self.collectives if peer is None else self.transfers, operation)
        return operation


def _compute(name, given, group):
    outputs = [*tensors.flat(v for k, v in given.items() if k.startswith(("output", "tensor")))]
    inputs = [*tensors.flat(v for k, v in given.items() if k.startswith("input"))]
    for index, output in enumerate(outputs):
        if inputs:
            source = inputs[index % len(inputs)].flatten()
            if "gather" in name:
                source = source.repeat(output.numel() // max(source.numel(), 1))
            elif "reduce_scatter" in name:
                whole = inputs[group.rank] if len(inputs) > len(outputs) else None
                source = source.chunk(group.size)[group.rank] if whole is None else whole
            if source.numel() == output.numel():
                output.data[...] = source.view(output.shape)
        if "recv" in name:
            output.data.zero_()
        elif "reduce_op" in given and given["reduce_op"].op() == int(c10d.ReduceOp.SUM):
            output.data.mul_(group.size)
    return outputs


def _operator(operator, keys, *args):
    schema = operator._schema
    given = {each.name: each.default_value for each in schema.arguments}
    given |= zip(given, args, strict=False)
    real = native.ProcessGroup.unbox(given["process_group"])
    group, name = _groups.get(real.group_name), operator._opname
    on_device = any(map(tensors.on_device, tensors.flat(args)))
    if not group or (not on_device and torch.device("cpu") in real._device_types):
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)
    group.watchdog.description, is_async = real.group_desc, given.get("async_op", True)
    operation = group.launch(given.get("dst", given.get("src")), is_async)
    with tensors.unseen():
        outputs = _compute(name, given, group)
    # Host tensors come from DDP's C++, which sends copies of them and reads those back:
    # verify_params_across_processes and Reducer::sync_bucket_indices.
    work = Work(operation, outputs, blocks_host=name == "barrier" or not on_device)
    if is_async:
        boxed = native.ProcessGroup.barrier(_Disguise(work), native.BarrierOptions()).boxed()
    else:
        if name == "barrier":
            rules.synchronise(queue=thread.stream)
        boxed = native.Work.boxed(None)  # a blocking collective has no work to wait for
    return (args[0], boxed) if len(schema.returns) == 2 else boxed


class _Backend(type):
    """A `ProcessGroup` takes only a backend of C++, so it gets one that does nothing."""

    def __call__(cls, store, rank, size, options):
        _groups[options.group_name] = Group(store, rank, size, options)
        return native.FakeProcessGroup._create_internal(rank, size)

    def __instancecheck__(cls, instance):
        return isinstance(instance, native.FakeProcessGroup)


class ProcessGroupNCCL(metaclass=_Backend):
    Options = SimpleNamespace


def install():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name[6:] not in ("check_for_nan", "monitored_barrier_"):
            kernel = functools.partial(_operator, getattr(torch.ops.c10d, name[6:]).default)
            _library.impl(name, kernel, "BackendSelect", with_keyset=True)
            _library.impl(name, torch.library.fallthrough_kernel, tensors.KEY)
    sequence, shutdown = (
        native.ProcessGroup._get_sequence_number_for_group,
        native.ProcessGroup.shutdown,
    )

    def sequence_number(self):
        group = _groups.get(self.group_name)
        return group.collectives if group else sequence(self)

    def flush(self):  # ProcessGroupNCCL::shutdown waits for what is pending
        if group := _groups.pop(self.group_name, None):
            for communicator in group.communicators.values():
                timeline.wait(communicator.last)
        shutdown(self)

    tensors.never_compiled(_operator)
    native.ProcessGroup._get_sequence_number_for_group = sequence_number
    native.ProcessGroup.shutdown = flush
    native.FakeProcessGroup._set_sequence_number_for_group = lambda self: None
    native._dump_nccl_trace, native._dump_nccl_trace_json = watchdog.dump, watchdog.dump_json
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
