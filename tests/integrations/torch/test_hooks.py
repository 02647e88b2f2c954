"""A watched model computes, compiles, saves and copies as an unwatched one does."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.hooks import RemovableHandle

import trainstat
from tests.support import tool
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument

PASSES = "training_forward_duration_seconds_count"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        return self.layers(x).tanh()


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


def compiled(model, backend="aot_eager"):
    return torch.compile(model, backend=backend, fullgraph=True)


def compiled_in_place(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


# How the model is built with `watch`, and how many of 6 forward passes can then be timed.
SETUPS = {
    "eager": (lambda watch: watch(Net()), 6),
    "compiled, then watched": (lambda watch: watch(compiled(layers())), 6),
    "watched, then compiled": (lambda watch: compiled(watch(Net())), 6),
    "compiled in place": (lambda watch: compiled_in_place(watch(Net())), 6),
    "inlined by the compiler": (lambda watch: compiled(watch(layers())), 6),
}


def train(build, watched):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model = build(instrument if watched else lambda model: model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True)
    losses = []
    for batch in trainstat.track(loader) if watched else loader:
        losses.append(model(batch).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    graphs = counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]
    return [loss.item().hex() for loss in losses], graphs, dict(counters["graph_break"])


@pytest.mark.parametrize("setup", SETUPS)
def test_losses_and_graphs_are_identical(setup, polled, warnings):
    build, timed = SETUPS[setup]
    assert train(build, watched=False) == train(build, watched=True)
    scrape = polled()
    assert scrape.value(PASSES) == timed
    assert scrape.value("compile_runs_total") == (None if setup == "eager" else 1)
    assert not warnings()


@pytest.mark.optional
def test_losses_and_graphs_are_identical_under_inductor():
    tool("g++", "clang++")

    def build(watch):
        return compiled(watch(Net()), "inductor")

    assert train(build, watched=False) == train(build, watched=True)


def test_a_collection_in_compiled_code_is_not_compiled(manual_gc):
    def step(x):
        garbage = [x + 1]
        garbage.append(garbage)
        del garbage
        gc.collect(0)  # a graph break, so it runs with Dynamo watching for frames
        return x * 2

    frames = []
    for watched in (False, True):
        torch.compiler.reset()
        counters.clear()
        if watched:
            instrument()
        torch.compile(step, backend="eager")(torch.ones(3))
        frames.append(counters["frames"]["total"])
    assert frames[0] == frames[1]


def double(module, args, output):
    return output * 2


def test_a_saved_model_has_the_users_hooks_and_nothing_of_trainstat():
    model = Net().eval()
    handle = model.register_forward_hook(double)
    unwatched = pickle.dumps(model._forward_hooks), list(model.state_dict())
    instrument(model)
    assert (pickle.dumps(model._forward_hooks), list(model.state_dict())) == unwatched

    torch.save(model, file := io.BytesIO())
    assert b"trainstat" not in file.getvalue()
    file.seek(0)
    x = torch.ones(2, 4)
    for copied in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        assert torch.equal(copied(x), 2 * model.forward(x))
        assert not copied._forward_pre_hooks
        assert not copied._forward_pre_hooks_with_kwargs
    assert collect().value(PASSES) is None

    handle.remove()
    assert torch.equal(model(x), model.forward(x))
    assert collect().value(PASSES) == 1


def test_the_hooks_of_a_model_from_another_process_are_kept(monkeypatch):
    model = Net().eval()
    monkeypatch.setattr(RemovableHandle, "next_id", model.register_forward_hook(double).id - 1)
    x = torch.ones(2, 4)
    assert torch.equal(instrument(model)(x), 2 * model.forward(x))


EXPORTS = {
    "script": lambda model, x: torch.jit._script.script(model),
    "trace": lambda model, x: torch.jit._trace.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("how", EXPORTS)
def test_a_watched_model_can_be_exported(how, warnings):
    model, x = instrument(Net().eval()), torch.ones(2, 4)
    assert torch.equal(EXPORTS[how](model, x)(x), model(x))
    assert not warnings()
