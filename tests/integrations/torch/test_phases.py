"""Each phase gets its own time, by a clock that only the job's parts move."""

import io
import pickle
import signal
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import trainstat
from tests.integrations.timed import SECONDS, Parts, phases
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument, step
from trainstat.integrations.torch.monitor import Monitor
from trainstat.integrations.torch.patching import probes
from trainstat.store.store import DEFAULT
from trainstat.tracking.log import Log
from trainstat.tracking.threads import local


@pytest.fixture
def parts(now):
    return Parts(lambda phase: setattr(now, "seconds", now.seconds + SECONDS[phase]))


@pytest.mark.parametrize("source", ["loader", "tracked loader", "tracked list", "list", "found"])
def test_a_plain_loop(parts, source, tmp_path, warnings):
    model = parts.model()
    optimizer = parts.optimizer(model)
    if source == "found":
        Monitor.of(DEFAULT).find_loops()
    else:
        instrument(model)

    def batches(count, name):
        made = [torch.ones(2, 3)] * count if "list" in source else parts.loader(count)
        return trainstat.track(made, name=name) if "tracked" in source else made

    for _ in range(2):
        for batch in batches(3, "train"):
            model(batch).sum().backward()
            optimizer.step()
            parts.spend("other")
        model.eval()
        with torch.no_grad():
            for index, batch in enumerate(batches(2, "eval")):
                parts.spend("other") if index else None
                model(batch)
        model.train()
        torch.save(parts.saved(), tmp_path / "saved")

    data = SECONDS["data"] * ("list" not in source)
    expected = {
        phase: 6 * SECONDS[phase] for phase in ("forward", "backward", "optimizer", "other")
    }
    expected["evaluation"] = 4 * (data + SECONDS["forward"]) + 2 * SECONDS["other"]
    expected |= {"checkpoint": 2 * SECONDS["checkpoint"]} | ({"data": 6 * data} if data else {})
    assert phases() == expected
    if source in ("tracked loader", "found"):
        scrape = collect()
        assert scrape.by("name", "training_data_wait_seconds_total") == {"train": 6, "eval": 4}
        assert scrape.by("name", "training_step_duration_seconds_sum")["train"] == 6 * 11111
    assert not warnings()


@pytest.mark.parametrize("failing", ["data", "forward", "backward", "optimizer"])
def test_a_usual_step_that_raises_leaves_no_phase_open(parts, failing, warnings):
    class Rows(list):
        def __getitem__(self, index):
            parts.spend("data")
            return [torch.ones(3)]

    def spend(phase, usual=parts.spend):
        if (phase, number) == (failing, 5):
            raise ValueError
        usual(phase)

    Monitor.of(DEFAULT).find_loops()
    parts.spend, model = spend, parts.model()
    optimizer, batches = parts.optimizer(model), iter(DataLoader(Rows(range(8))))
    for number in range(8):
        assert local.thread.is_usual or number != 5
        try:
            model(*next(batches)).sum().backward()
            optimizer.step()
        except ValueError as error:
            blamed = vars(error).get("_trainstat_phase", "optimizer")  # no hook sees that raise
    parts.spend("other")
    names = ["data", "forward", "backward", "optimizer"]
    expected = {p: SECONDS[p] * (7 + (names.index(p) < names.index(failing))) for p in names}
    assert (phases(), blamed, warnings()) == (expected | {"other": SECONDS["other"]}, failing, [])
    assert local.thread.slot == 0


def test_a_step_loop_gets_its_data_wait_from_the_probes(parts):
    instrument()
    for batch in parts.loader(3):
        trainstat.step(len(batch))
    assert collect().value("training_data_wait_seconds_total") == 3


def test_a_module_within_loading_or_recomputation_is_no_forward_pass(parts):
    instrument()
    model, transform = parts.model(), parts.model()
    for batch in DataLoader([torch.ones(3)], collate_fn=lambda rows: transform(rows[0]).detach()):
        x = batch.expand(3).clone().requires_grad_()
        checkpoint(model, x, use_reentrant=True).sum().backward()
    forward = SECONDS["forward"]
    assert phases() == {"data": forward, "forward": forward, "backward": 100 + forward}


def test_a_teacher_is_no_evaluation(parts):
    teacher, model = parts.model().eval(), instrument(parts.model())
    for batch in [torch.ones(2, 3)] * 3:
        with torch.no_grad():
            teacher(batch)
        model(batch).sum().backward()
    assert phases() == {"forward": 60, "backward": 300}


def test_saves_are_checkpoints_and_pickling_is_not(parts, tmp_path):
    instrument()
    torch.save(parts.saved(), io.BytesIO())
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert "checkpoint" not in collect().by("phase", "rank_phase_seconds_total")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "a")
    assert "checkpoint" in collect().by("phase", "rank_phase_seconds_total")


def test_compiling_is_a_phase_of_its_own(parts):
    def backend(graph, inputs):
        parts.spend("compile")
        return graph

    torch.compiler.reset()
    model = instrument(torch.compile(nn.Linear(3, 1), backend=backend))
    model(torch.ones(3))
    assert phases() == {"compile": SECONDS["compile"]}
    assert collect().value("training_forward_duration_seconds_sum") == 0


def test_a_call_of_a_compiled_function_is_progress(now):
    torch.compiler.reset()
    instrument()
    function = torch.compile(nn.Linear(3, 1).forward, backend="eager")
    times = []
    for _ in range(3):
        now.seconds += 60
        function(torch.ones(3))
        times.append(DEFAULT.read() and DEFAULT.part(Log).state().timeline.trainer.last)
    assert times == [1060, 1120, 1180]


@pytest.mark.parametrize("compiled", ["step", "optimiser", "blocks", "module with a break"])
def test_compiled_code_is_the_same(compiled, warnings):
    class Breaking(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.tanh()

    def train(measured):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(Breaking(3, 3), nn.Linear(3, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if measured:
            instrument(model)

        def maybe(what, function):
            return torch.compile(function, backend="aot_eager") if compiled == what else function

        for index in range(len(model)):
            model[index] = maybe("blocks", model[index])
        forward, update = maybe("module with a break", model), maybe("optimiser", optimizer.step)

        def step(batch):
            with trainstat.phase("mine") if measured else nullcontext():
                loss = forward(batch).square().mean()
            if measured:
                trainstat.log({"loss": loss})
            loss.backward()
            update()
            return loss

        step = maybe("step", step)
        losses = [step(batch).item() for batch in DataLoader(torch.randn(12, 3), 4)]
        return losses, dict(counters["stats"]), sum(counters["graph_break"].values())

    assert train(measured=False) == train(measured=True)
    assert not warnings()


def test_a_fault_turns_off_that_probe_alone(parts, monkeypatch, warnings):
    model = instrument(parts.model())
    optimizer = parts.optimizer(model)
    monkeypatch.setattr(step.optimizer, "Updated", None)
    for _ in range(3):
        model(torch.ones(2, 3)).sum().backward()
        optimizer.step()
    assert phases() == {"forward": 30, "backward": 300, "optimizer": 1000, "other": 2000}
    assert ["optimiser steps" in warning for warning in warnings()] == [True]


def test_close_leaves_nothing_that_measures(parts, tmp_path):
    model = parts.model()
    with trainstat.start(port=0):
        instrument(model)
    for batch in parts.loader(2):
        model(batch).sum().backward()
        parts.optimizer(model).step()
    torch.save({}, tmp_path / "saved")
    assert (collect().samples, probes.monitors) == ([], [])


def test_close_puts_the_originals_back(jobs):
    job = jobs.script(
        """
import gc, torch
from torch.optim import optimizer
from trainstat.integrations.torch import instrument, step
def state():
    loader, work = torch.utils.data.DataLoader, torch.distributed.Work
    owners = torch, torch.autograd, torch.nn.Module, loader, work
    hooks = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
    hooks += (gc.callbacks,)
    return [[*map(id, vars(owner).values())] for owner in owners], [*map(len, hooks)]
before = state()
with trainstat.start(port=0):
    instrument()
    assert state() != before
assert state() == before
"""
    )
    assert (job.end(), job.warnings()) == (0, [])


def test_what_a_signal_handler_raises_within_a_probe_reaches_the_job(parts, monkeypatch, warnings):
    def handler(*_):
        raise TimeoutError

    model = instrument(parts.model())
    with monkeypatch.context() as patch:
        patch.setattr(step.forward, "Returned", lambda *_: signal.raise_signal(signal.SIGUSR1))
        previous = signal.signal(signal.SIGUSR1, handler)
        with pytest.raises(TimeoutError):
            model(torch.ones(2, 3))
        signal.signal(signal.SIGUSR1, previous)
    model(torch.ones(2, 3))
    parts.spend("other")
    assert (phases(), warnings()) == ({"forward": 20, "startup": SECONDS["other"]}, [])
