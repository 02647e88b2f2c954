"""The CUDA code, against a stand-in for a device that runs behind the host."""

import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch

import trainstat
from tests.integrations.timed import Parts
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument
from trainstat.store.store import DEFAULT
from trainstat.tracking import cuda_events, tensors

WORK = {"forward": 2**-5, "backward": 2**-4, "optimizer": 2**-7, "communication": 2**-6}

EVENTS = 11  # in a sampled step: at both ends of those four and of data, and one to close it


class OnGpu(torch.Tensor):
    """Says that it is on the device. To ask for its value would synchronise."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu, item = torch.device("cuda:1"), True, False, None


class Gpu:
    """One stream. Launching takes the host no time, and there is no way to wait for the device."""

    def __init__(self, now):
        self.now, self.busy_until = now, 0.0
        self.capturing = False
        self.recorded, self.events = 0, []

    def launch(self, phase):
        self.busy_until = self.reached() + WORK.get(phase, 0)

    def reached(self):
        return max(self.busy_until, self.now.seconds)

    def event(gpu, enable_timing):
        class Event:
            def record(self, stream):
                assert (stream, gpu.capturing) == ("the stream of cuda:1", False)
                gpu.recorded += 1
                self.time = gpu.reached()

            def query(self):
                assert not gpu.capturing
                return self.time <= gpu.now.seconds

            def elapsed_time(self, end):
                assert (enable_timing, end.query()) == (True, True)
                return (end.time - self.time) * 1000

        event = Event()
        gpu.events.append(weakref.ref(event))
        return event

    def pinned_memory(gpu, size):
        class Slot:
            def copy_(self, tensor, non_blocking):
                assert (non_blocking, gpu.capturing, tensor.requires_grad) == (True, False, False)
                self.value, self.time = tensor.item(), gpu.reached()

            def item(self):
                assert self.time <= gpu.now.seconds
                return self.value

        return [Slot() for _ in range(size)]


@pytest.fixture
def gpu(monkeypatch, now):
    gpu = Gpu(now)
    for name, value in {
        "Event": gpu.event,
        "current_stream": lambda device: f"the stream of {device}",
        "is_current_stream_capturing": lambda: gpu.capturing,
        "is_initialized": lambda: True,
        "get_allocator_backend": lambda: "another",
        "get_device_properties": lambda device: SimpleNamespace(uuid=f"abc-{device.index}"),
        "synchronize": None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(cuda_events, "pinned_memory", gpu.pinned_memory)
    monkeypatch.setattr(cuda_events, "_free", {})
    monkeypatch.setattr(tensors, "_pinned", [])
    return gpu


def train(gpu, steps, accumulation=1, host_seconds=0.25):
    parts = Parts(gpu.launch)
    model = instrument(parts.model())
    optimizer = parts.optimizer(model)
    for index in trainstat.track(range(steps), samples=2):
        model(torch.ones(2, 3)).sum().as_subclass(OnGpu).backward()
        if (index + 1) % accumulation == 0:
            with trainstat.phase("communication"):
                gpu.launch("communication")
            optimizer.step()
        gpu.now.seconds += host_seconds


def device_phases():
    return collect().by("phase", "rank_device_phase_seconds")


def test_the_times_are_the_devices_and_the_uuid_is_nvidias(gpu, warnings):
    train(gpu, 12)
    assert device_phases() == WORK
    scrape = collect()
    forward = [scrape.value(f"training_forward_duration_seconds_{x}") for x in ("sum", "count")]
    assert forward[0] / forward[1] == WORK["forward"]
    assert scrape.by("device", "rank_device_info", uuid="GPU-abc-1") == {"cuda:1": 1}
    assert not warnings()


def test_under_accumulation_they_are_for_one_step(gpu):
    train(gpu, 16, accumulation=4)
    shared = {phase: WORK[phase] / 4 for phase in ("optimizer", "communication")}
    assert device_phases() == WORK | shared


def test_nothing_is_shown_before_the_device_gets_there(gpu):
    gpu.busy_until = math.inf
    train(gpu, 20)
    assert (device_phases(), gpu.recorded) == ({}, EVENTS)
    assert collect().value("training_forward_duration_seconds_count") is None


def test_one_step_a_second_is_sampled_with_events_that_are_reused_and_never_freed(gpu):
    train(gpu, 81, host_seconds=0.125)
    assert (gpu.recorded, len(gpu.events)) == (10 * EVENTS, EVENTS)
    DEFAULT.clear()
    gc.collect()
    assert all(event() is not None for event in gpu.events)


def test_a_graph_capture_is_left_alone(gpu, warnings):
    train(gpu, 2)
    trainstat.log({"loss": torch.ones(1).as_subclass(OnGpu)})
    gpu.capturing, before = True, gpu.recorded
    train(gpu, 12)
    trainstat.log({"loss": torch.ones(1).as_subclass(OnGpu)})
    assert (gpu.recorded, warnings()) == (before, [])


def test_a_logged_tensor_arrives_later_and_no_nan_is_missed(gpu):
    gpu.busy_until = gpu.now.seconds + 5
    for value in (1.0, math.nan, 0.5):
        trainstat.log({"loss": torch.tensor(value, requires_grad=True).as_subclass(OnGpu)})
    assert collect().select("training_scalar") == []
    gpu.now.seconds += 5
    assert collect().value("training_scalar") == 0.5
    assert collect().value("training_nonfinite_total") == 1


def test_a_logged_tensor_keeps_no_graph_alive():
    activations = torch.ones(3, requires_grad=True) * 2
    loss = activations.square().sum()
    trainstat.log({"loss": loss, "half": torch.ones(1, 1, dtype=torch.bfloat16)})
    references = weakref.ref(loss), weakref.ref(activations)
    del loss, activations
    assert [reference() for reference in references] == [None, None]
    assert collect().by("key", "training_scalar") == {"loss": 12, "half": 1}


@pytest.mark.parametrize("tensor", [torch.ones(2), torch.ones(1, device="meta")], ids=str)
def test_a_tensor_that_cannot_be_read_costs_one_warning(tensor, warnings):
    trainstat.log({"odd": tensor})
    assert ["'odd'" in warning for warning in warnings()] == [True]
