import pytest

from tests.support.scrape import collect
from tests.text.samples import epoch, events, profile
from trainstat import Registry
from trainstat.launch.epochs import Profiler
from trainstat.registry import store_of
from trainstat.text.records import ProfilingEpoch


def exported(*texts):
    registry = Registry()
    profiler = Profiler(store_of(registry), "default")
    for record in events("".join(texts)):
        if record.type == "ProfilingStats":
            profiler.stats(record.fields)
        else:
            profiler.epoch(ProfilingEpoch(**record.fields))
    return collect(registry)


def training(times, *, before=(), every=1, lists="each", first=1):
    """What a callback prints for every k-th epoch, and its program after each or at the end."""
    for index, time in enumerate(times):
        block = epoch(first + index, time) if (first + index) % every == 0 else ""
        listed = profile([*before, *times[: index + 1]])
        yield {"each": block + listed, "early": listed + block, "end": block}[lists]
    yield profile([*before, *times])


@pytest.mark.parametrize("times", [[1.004, 2.5, 0.751, 4.0, 3.25], [2.0] * 5])
@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("lists", ["each", "early", "end"])
@pytest.mark.parametrize("second", ["none", "reused", "new", "resumed"])
def test_an_epoch_counts_once_whichever_forms_report_it(times, every, lists, second):
    texts, total = list(training(times, every=every, lists=lists)), list(times)
    if second != "none":
        more = [time + 0.001 for time in times[:4]]
        before, first = times if second == "reused" else (), 31 if second == "resumed" else 1
        lists = "each" if (second, lists) == ("resumed", "early") else lists
        texts += training(more, before=before, every=every, lists=lists, first=first)
        total += more
    scrape = exported(*texts)
    assert scrape.value("training_epoch_duration_seconds_count") == len(total)
    assert scrape.value("training_epoch_duration_seconds_sum") == pytest.approx(
        sum(total), abs=0.05
    )


def test_blocks_alone_count_the_epochs_that_they_report():
    scrape = exported(epoch(5, 2.0), epoch(10, 2.0), epoch(5, 2.0))
    assert scrape.value("training_epoch_duration_seconds_count") == 3


@pytest.mark.parametrize(
    ("texts", "rate"),
    [
        ([epoch(1, 0.5)], 20),
        ([epoch(1, 0.5), profile([0.5])], 20),
        ([epoch(1, 0.5), profile([0.5], rate=19.5)], 19.5),
        ([profile([0.5], rate=19.5), epoch(1, 2.0)], 5),
        ([epoch(1, 0.001)], None),
    ],
)
def test_the_rate_is_the_latest_one_measured(texts, rate):
    assert exported(*texts).value("training_batches_per_second") == rate


def test_the_display_text_keeps_the_peak_memory_that_it_does_not_carry():
    display = "=== Profiling Statistics ===\nTotal time: 9.50s\nSamples/sec: 0.00\n"
    scrape = exported(profile(peak=2.0), display, "Batches/sec: 4.25\nAvg batch time: 0.2353s\n")
    assert scrape.value("training_peak_memory_bytes") == 2 << 20
    assert scrape.value("training_elapsed_seconds") == 9.5
    assert scrape.value("training_samples_per_second") is None
