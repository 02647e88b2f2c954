"""The files in `pickles` were written by the releases. Users have such in their checkpoints."""

import pickle
from pathlib import Path

import pytest

from tests.support.examples import ALL, GC
from tests.support.scrape import collect
from trainstat.registry import DEFAULT

PICKLES = Path(__file__).with_name("pickles")


@pytest.fixture(params=sorted(folder.name for folder in PICKLES.iterdir()))
def load(request):
    return lambda name: pickle.loads((PICKLES / request.param / f"{name}.pickle").read_bytes())


def counts(registry=None, name="old"):
    scrape = collect(registry)
    return [scrape.value(f"training_{what}_total", name=name) for what in ("samples", "tokens")]


def test_stats(load):
    assert load("stats") == ALL


def test_registries(load):
    default, own = load("registries")
    assert default is DEFAULT
    own.record(GC)
    assert (collect(own).value("gc_cycles_total"), collect().samples) == (1, [])


@pytest.mark.parametrize("load", ["0.2.0", "0.3.0"], indirect=True)
def test_phases(load, clock):
    for phase in load("phases"):
        with phase:
            clock.now += 1
    found = collect().by("phase", "rank_phase_seconds_total")
    assert found == {"checkpoint": 1, "mine": 1, "startup": 1}


def test_an_exporter_that_was_disabled(load):
    with load("disabled-exporter") as exporter:
        assert (exporter.port, exporter.flush()) == (None, True)


@pytest.mark.parametrize("name", ["tracked-sized", "tracked-iterator"])
def test_tracked_loaders(load, name):
    assert list(load(name)) == ["ab", "cde"]
    assert counts() == [5, 14]


@pytest.mark.parametrize("again", [False, True])
def test_a_loader_still_records_in_the_registry_that_was_saved_with_it(load, again):
    saved = load("tracked-with-registry")
    registry, loader = pickle.loads(pickle.dumps(saved)) if again else saved
    assert len(list(loader)) == len(loader) == 2
    assert (counts(registry), counts()) == ([5, 14], [None, None])


@pytest.mark.full
def test_a_tracked_data_loader(load):
    assert [len(batch) for batch in load("tracked-data-loader")] == [4, 4, 2]
    assert counts() == [10, None]


@pytest.mark.full
def test_the_lightning_callback(load):
    from tests.integrations.test_lightning import Model, batches, trainer

    trainer(load("lightning-callback"), max_epochs=1).fit(Model(), batches(8))
    assert counts(name="train") == [2 * 5, 2 * 1]


@pytest.mark.full
def test_the_transformers_callback(load):
    from trainstat.integrations.transformers import TrainstatCallback

    callback = load("transformers-callback")
    assert type(callback) is TrainstatCallback
    assert callback.__reduce__()[0].keywords["samples"] == 5
