"""Backward passes that run on a thread of their own, as they do on a GPU."""

import threading

import pytest
import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint

from tests.integrations.loops import loop
from tests.integrations.timed import SECONDS, Parts, phases
from tests.integrations.torch.test_finder import find
from trainstat.store.store import DEFAULT
from trainstat.tracking.log import Log
from trainstat.tracking.threads import local


class Elsewhere:
    """Autograd's engine, with the caller waiting for another thread. Nested passes stay on that."""

    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run_backward(self, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            return self.engine.run_backward(*args, **kwargs)
        thread = threading.Thread(target=self.engine.run_backward, args=args, kwargs=kwargs)
        thread.start()
        return thread.join()


@pytest.fixture
def group(monkeypatch):
    variable = torch.autograd.Variable
    monkeypatch.setattr(variable, "_execution_engine", Elsewhere(variable._execution_engine))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("reentrant", [True, False])
def test_ddp_with_checkpointing_leaves_no_phase_open(group, now, reentrant, warnings):
    parts = Parts(lambda phase: setattr(now, "seconds", now.seconds + SECONDS[phase]))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = torch.nn.Linear(3, 3), parts.model()

        def forward(self, x):
            return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    find()
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = parts.optimizer(model)
    for batch in parts.loader(5):
        model(batch).sum().backward()
        optimizer.step()
        parts.spend("other")
    assert phases() == {
        "data": 5,
        "forward": 50,
        "backward": 550,
        "optimizer": 5000,
        "other": 50000,
    }
    assert (loop("train")["samples"], loop("train")["steps"], warnings()) == (10, 5, [])
    lanes = DEFAULT.part(Log).state().lanes
    assert (local.thread.open, local.thread.slot, [lane.stack for lane in lanes.values()]) == (
        [],
        0,
        [[]],
    )
