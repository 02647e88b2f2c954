from threading import get_ident

import pytest
import torch

import trainstat
from tests.support import wait_for
from tests.support.scrape import scrape
from trainstat.integrations.torch import instrument


def memory_stats(requests=0, misses=0, freed=0, reserved=0, peak=0, retries=0, ooms=0):
    return {
        "allocation.all.allocated": requests,
        "allocation.all.current": requests - freed,
        "allocation.all.freed": freed,
        "allocated_bytes.all.peak": peak,
        "reserved_bytes.all.current": reserved,
        "segment.all.allocated": min(misses, 1),  # as under expandable_segments
        "num_device_alloc": misses,
        "num_alloc_retries": retries,
        "num_ooms": ooms,
    }


@pytest.fixture
def devices(monkeypatch):
    """Stands in for CUDA: what `memory_stats` gives for each of two devices."""
    stats = [memory_stats(), memory_stats()]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(stats))
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: stats[device])
    instrument()
    return stats


def pool(scrape, name="cuda:0"):
    prefix = "trainstat_pool_"
    found = [s for s in scrape.samples if s.name.startswith(prefix) and s.labels["name"] == name]
    return {s.name.removeprefix(prefix).removesuffix("_total"): s.value for s in found}


def test_maps_each_device_in_use(devices, polled):
    devices[1] = memory_stats(100, 10, 80, reserved=4096, peak=3000, retries=2, ooms=1)
    polled()
    scrape = polled()
    assert pool(scrape, "cuda:0") == {}
    assert pool(scrape, "cuda:1") == {
        "hits": 90,
        "misses": 10,
        "buffers_returned": 80,
        "resets": 0,
        "hit_ratio": 0.9,
        "memory_bytes": 4096,
        "peak_memory_bytes": 3000,
        "allocation_retries": 2,
        "out_of_memory_errors": 1,
    }


def test_hits_do_not_fall_when_one_request_maps_several_ranges(devices, polled):
    devices[0] = memory_stats(100, 10)
    polled()
    devices[0] = memory_stats(101, 13)
    assert pool(polled()).items() >= {"hits": 90, "misses": 13, "resets": 0}.items()


def test_totals_keep_rising_when_the_user_resets_the_counters(devices, polled):
    for devices[0] in (
        memory_stats(100, 10, retries=3, ooms=1),
        memory_stats(),
        memory_stats(20, 5, retries=1),
    ):
        found = pool(polled())
    expected = {"hits": 105, "misses": 15, "resets": 1, "allocation_retries": 4}
    assert found.items() >= {**expected, "out_of_memory_errors": 1}.items()


def test_a_first_allocation_that_fails_is_reported(devices, polled):
    devices[0] = memory_stats(retries=1, ooms=1)
    assert pool(polled())["out_of_memory_errors"] == 1


def test_a_backend_that_does_not_count_has_no_pool(devices, polled, monkeypatch, warnings):
    devices[0] = memory_stats(reserved=4096, peak=3000)
    assert pool(polled()) == {}
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "memory_stats", None)
    assert pool(polled()) == {}
    assert not warnings()


def test_a_missing_key_costs_its_metrics_and_one_warning(devices, polled, warnings):
    devices[0] = memory_stats(100, 10, reserved=4096, peak=3000)
    del devices[0]["num_device_alloc"], devices[0]["num_ooms"]
    polled()
    assert pool(polled()) == {
        "memory_bytes": 4096,
        "peak_memory_bytes": 3000,
        "allocation_retries": 0,
    }
    (warning,) = warnings()
    assert "num_device_alloc" in warning


def test_after_an_error_the_gauges_are_absent_until_it_works_again(devices, polled, warnings):
    devices[0] = memory_stats(100, 10, reserved=4096, peak=3000)
    before = pool(polled())
    devices[0] = None
    polled()
    scrape = polled()
    assert before.keys() - pool(scrape).keys() == {"hit_ratio", "memory_bytes", "peak_memory_bytes"}
    assert scrape.value("exporter_errors_total", kind="integration") >= len(warnings()) == 1
    devices[0] = memory_stats(200, 10, reserved=8192, peak=3000)
    assert pool(polled()).items() >= {"hits": 190, "memory_bytes": 8192, "resets": 0}.items()


@pytest.mark.parametrize(
    "work",
    [lambda: torch.nn.ReLU()(torch.ones(1)), lambda: trainstat.step(1)],
    ids=["model", "step"],
)
def test_it_is_read_only_on_the_training_thread(devices, monkeypatch, work):
    """From another thread, `memory_stats` can deadlock with a custom allocator."""
    readers = set()
    stats = memory_stats(100, 10)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: readers.add(get_ident()) or stats)
    port = trainstat.start(port=0).port
    work()
    wait_for(lambda: scrape(port).value("pool_hits_total", name="cuda:0") == 90)
    assert readers == {get_ident()}


def test_cuda_is_left_alone_until_the_program_uses_it(polled, monkeypatch, warnings):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for function in ("device_count", "memory_stats", "get_allocator_backend"):
        monkeypatch.setattr(torch.cuda, function, None)
    instrument()
    assert pool(polled()) == {}
    assert not warnings()
