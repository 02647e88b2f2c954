import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import trainstat
from tests.support import ROOT
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument
from trainstat.registry import store_of

PASSES = "training_forward_duration_seconds_count"
X = torch.ones(2)

pytestmark = pytest.mark.usefixtures("manual_gc")


def test_importing_trainstat_imports_no_framework():
    code = "import sys, trainstat.integrations; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "lightning", "transformers"} & set(modules)


def test_a_second_call_doubles_nothing_and_a_new_model_replaces_the_old():
    old, model = instrument(nn.Linear(2, 2)), nn.Linear(2, 2)
    assert instrument(instrument(model)) is model
    old(X), model(X), gc.collect(0)
    assert collect().value(PASSES) == collect().value("gc_cycles_total") == 1


def test_two_registries_each_see_everything():
    other = trainstat.Registry()
    instrument(instrument(nn.Linear(2, 2)), registry=other)(X)
    gc.collect(0)
    for scrape in (collect(), collect(other)):
        assert scrape.value(PASSES) == scrape.value("gc_cycles_total") == 1
    store_of(other).clear()


def test_it_ends_with_the_exporter_and_can_begin_again():
    model = nn.Linear(2, 2)
    for _ in range(2):
        with trainstat.start(port=0):
            instrument(model)(X)
            ours = gc.callbacks[-1]
            assert collect().value(PASSES) == 1
        model(X), gc.collect(0)
        assert not collect().samples
        assert not model._forward_hooks
        assert ours not in gc.callbacks


def test_a_watched_model_is_freed_as_soon_as_it_is_dropped():
    model = weakref.ref(instrument(nn.Linear(2, 2)))
    assert model() is None


def test_nothing_is_installed_when_disabled(monkeypatch):
    monkeypatch.setenv("TRAINSTAT_DISABLED", "1")
    callbacks = gc.callbacks.copy()
    assert not instrument(nn.Linear(2, 2))._forward_hooks
    assert gc.callbacks == callbacks


def test_a_wrong_argument_is_named():
    with pytest.raises(TypeError, match="Module, not a dict"):
        instrument({})
    with pytest.raises(ValueError, match="name"):
        instrument(name="")


WORKERS = """
import gc, torch, trainstat
from tests.support.scrape import collect
from trainstat.integrations.torch import instrument

model = instrument(torch.nn.Linear(2, 2))

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        instrument(model)(torch.ones(2))
        gc.collect()
        return len(collect().samples) + len(gc.callbacks)

if __name__ == "__main__":
    for start in ("fork", "spawn"):
        options = {"num_workers": 1, "multiprocessing_context": start}
        print(*torch.utils.data.DataLoader(Data(), None, **options))
"""


def test_data_loader_workers_measure_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (script := tmp_path / "workers.py").write_text(WORKERS)
    assert subprocess.check_output([sys.executable, script], text=True).split() == ["0", "0"]
