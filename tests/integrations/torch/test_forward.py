import gc

import pytest
import torch
from torch import nn

from tests.support.scrape import collect
from trainstat.integrations.torch import instrument


class Timed(nn.Linear):
    """A layer that does `work` in its forward pass."""

    def __init__(self, work):
        super().__init__(2, 2)
        self.work = work

    def forward(self):
        self.work()


def taking(seconds, now):
    return Timed(lambda: setattr(now, "seconds", now.seconds + seconds))


def passes(**labels):
    scrape, metric = collect(), "training_forward_duration_seconds"
    return scrape.value(f"{metric}_count", **labels), scrape.value(f"{metric}_sum", **labels)


def test_times_passes_that_have_gradients(now):
    model = instrument(taking(0.25, now), name="net")
    model()
    now.seconds += 5
    model()
    with torch.no_grad():
        model()
    assert passes(name="net") == (2, 0.5)


def test_a_pass_that_raises_is_not_counted_and_spoils_no_other(now):
    model = instrument(taking(0.25, now))
    with pytest.raises(TypeError):
        model("unexpected")
    now.seconds += 5
    model()
    assert passes() == (1, 0.25)


@pytest.mark.usefixtures("manual_gc")
def test_a_collection_is_not_forward_time(now):
    class Slow:
        def __del__(self):
            now.seconds += 4

    def work():
        garbage = Slow()
        garbage.itself = garbage
        del garbage
        gc.collect(0)
        now.seconds += 0.25

    instrument(Timed(work))()
    assert passes() == (1, pytest.approx(0.25))


def test_another_kind_of_device_is_not_timed_by_the_host(now, warnings):
    class OnMps(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        device = torch.device("mps")

    model = instrument(taking(0.25, now))
    for _ in range(2):
        model.weight.sum().as_subclass(OnMps).backward()
        model()
    assert passes() == (None, None)
    assert ["mps" in warning for warning in warnings()] == [True]


def test_an_export_is_not_a_forward_pass():
    torch.export.export(instrument(nn.Linear(2, 2)), (torch.ones(2),), strict=False)
    assert passes() == (None, None)


def test_a_script_module_is_timed():
    assert instrument(torch.jit._script.script(nn.Linear(2, 2)))(torch.ones(2)).shape == (2,)
    assert passes()[0] == 1


def test_a_model_within_another_is_timed_alone(now):
    inner = instrument(taking(0.25, now))
    Timed(lambda: (taking(5, now)(), inner()))()
    assert passes() == (1, 0.25)


def test_a_model_within_compiled_code_gets_a_warning(warnings):
    inner = instrument(nn.Linear(2, 2), name="inner")
    model = torch.compile(nn.Sequential(inner), backend="eager")
    for _ in range(10):
        model(torch.ones(2)).sum().backward()
    assert passes() == (None, None)
    assert ["'inner' has no forward time" in warning for warning in warnings()] == [True]
