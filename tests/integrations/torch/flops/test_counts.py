"""Each job has the FLOPs of its formula, and is the same job as without trainstat."""

import warnings as python_warnings

import pytest
import torch

from tests.integrations.torch.flops.jobs import COMPILED, EAGER
from tests.integrations.torch.test_finder import find
from tests.support.scrape import collect
from trainstat.store.store import DEFAULT


def counted():
    DEFAULT.refresh(final=True)
    return collect().value("training_flops_total", name="train")


def outcome(job, monkeypatch):
    """The job's formula, and all that must not change."""
    from torch._dynamo.output_graph import OutputGraph

    graphs, original = [], OutputGraph._call_user_compiler

    def compiling(self, module, *inputs):
        graphs.append(module.print_readable(print_output=False))
        return original(self, module, *inputs)

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    with monkeypatch.context() as patch, python_warnings.catch_warnings(record=True) as caught:
        patch.setattr(torch._logging._internal.trace_log, "handlers", [])  # pytest's are slow
        patch.setattr(OutputGraph, "_call_user_compiler", compiling)
        model, flops = job()
    return flops, {
        "weights": [weight.tolist() for weight in model.parameters()],
        "random": torch.get_rng_state().tolist(),
        "graphs": graphs,
        "frames": {**torch._dynamo.utils.counters["frames"]},
        "warnings": {str(warning.message) for warning in caught},
    }


@pytest.mark.parametrize("name", EAGER | COMPILED)
def test_the_count_is_right_and_the_job_unchanged(name, monkeypatch, warnings):
    job = (EAGER | COMPILED)[name]
    flops, bare = outcome(job, monkeypatch)
    find()
    _, measured = outcome(job, monkeypatch)
    assert measured.pop("warnings") <= bare.pop("warnings")
    assert measured == bare
    assert counted() == pytest.approx(flops, rel=1e-3)
    assert [warning for warning in warnings() if "samples" not in warning] == []
