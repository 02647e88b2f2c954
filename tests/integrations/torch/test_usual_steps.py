"""Programs that train as usual, and then do something else."""

import threading

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader

import trainstat
from tests.integrations.loops import loop
from tests.integrations.torch.loop_kinds import Job, loader, synthetic
from tests.integrations.torch.test_finder import find, scalars
from trainstat.integrations.torch import instrument
from trainstat.integrations.torch.step.models import Model
from trainstat.store.store import DEFAULT
from trainstat.tracking.log import Log
from trainstat.tracking.threads import local


@pytest.fixture
def job(now):
    find()
    (job := Job()).epoch(loader(32))
    assert local.thread.is_usual
    return job


def open_phases():
    DEFAULT.read()
    lanes = DEFAULT.part(Log).state().lanes.values()
    return [phase for lane in lanes for phase in lane.stack], local.thread.slot


def test_a_backward_pass_on_another_thread_leaves_no_phase_open(job):
    def elsewhere(*_):
        thread = threading.Thread(target=torch.ones((), requires_grad=True).backward)
        thread.start()
        thread.join()

    job.model.register_forward_hook(elsewhere)
    job.step(synthetic())
    assert open_phases() == ([], 0)


def test_a_phase_may_begin_within_a_call_and_end_after_it(job):
    phase = trainstat.phase("mine")
    job.model.register_forward_pre_hook(lambda *_: phase.__enter__())
    job.model(torch.ones(2, 3))
    phase.__exit__(None, None, None)
    assert open_phases() == ([], 0)


def test_a_later_batch_may_be_nested(job):
    def default_collate(rows):
        return [torch.nested.nested_tensor(rows) if len(rows) == 1 else torch.stack(rows)]

    assert len([*DataLoader(torch.ones(5, 3), 2, collate_fn=default_collate)]) == 3


@pytest.mark.parametrize("how", ["meta", "fake"])
def test_a_call_that_computes_nothing_is_no_evaluation(job, how):
    job.model.eval()
    x, weights = torch.ones(100, 3), {k: v.to("meta") for k, v in job.model.named_parameters()}
    with torch.no_grad():
        if how == "meta":
            torch.func.functional_call(job.model, weights, x.to("meta"))
        else:
            with FakeTensorMode(allow_non_fake_inputs=True):
                job.model(x)
    DEFAULT.refresh(final=True)
    assert loop("eval")["samples"] is None


def test_the_rows_within_vmap_are_not_the_samples(job, warnings):
    for _ in range(5):
        torch.vmap(job.model, randomness="same")(torch.ones(50, 1, 3)).sum().backward()
        job.update()
    DEFAULT.refresh(final=True)
    assert (loop("train")["samples"], len(warnings())) == (32, 1)


def test_a_fake_optimisers_step_is_no_update(job):
    job.loss(synthetic()).backward()
    with FakeTensorMode():
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.5).step()
    job.update()
    assert scalars()["lr"] == 0.01


def test_a_model_that_has_lost_its_name_does_not_slow_the_next(now):
    old, new = Job(), Job()
    for job in (old, new):
        instrument(job.model)
        job.epoch(loader(32))
    assert Model.of(new.model).seen
