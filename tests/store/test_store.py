import pytest

from tests.support.examples import GC
from tests.support.scrape import collect
from trainstat import catalog
from trainstat.adapters import Adapter, recorded
from trainstat.store.channel import Channel
from trainstat.store.store import DEFAULT


@pytest.mark.parametrize("count", [3, 1000])
def test_a_bad_item_costs_only_itself(count, caplog):
    for index in range(count):
        DEFAULT.update("a", {catalog.COMPILE_RUNS: "many" if index == 1 else 1})
    collect()
    assert collect().value("compile_runs_total") == count - 1
    assert collect().value("exporter_errors_total", kind="internal") == 1
    assert ["'a'" in message for message in caplog.messages] == [True]


def test_what_a_signal_handler_raises_during_a_fold_reaches_the_job_and_costs_nothing():
    raises = [TimeoutError()]

    def fold(items, memo):
        if raises:
            raise raises.pop()
        return recorded.gc(items, memo)

    channel = Channel(Adapter(fold, batch_size=1))
    with pytest.raises(TimeoutError):
        channel.add(GC)
    assert channel.read()[catalog.GC_CYCLES] == 1
