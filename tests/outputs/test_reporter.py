import pytest

import trainstat
from tests.support.scrape import scrape
from trainstat import catalog
from trainstat.model.values import Labelled
from trainstat.store.store import DEFAULT, RANK


@pytest.mark.parametrize("settings", [{"port": 0}, {"serve": "thread"}])
def test_series_can_have_other_labels_than_name(settings):
    trainstat.step(1)
    for _ in range(2):
        DEFAULT.update(RANK, {Labelled(catalog.ERRORS, ("made-up",)): 2})
    exporter = trainstat.start(run="a", **settings)
    assert exporter.flush(20)
    (sample,) = scrape(exporter.port).select("exporter_errors_total", kind="made-up")
    assert (sample.labels, sample.value) == ({"run": "a", "rank": "0", "kind": "made-up"}, 4)
