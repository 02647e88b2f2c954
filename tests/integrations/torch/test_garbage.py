import gc
import io
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.scrape import collect
from trainstat.integrations.torch import instrument
from trainstat.integrations.torch.garbage import census
from trainstat.integrations.torch.garbage import collector as garbage


def cycle(*contents):
    loop = [*contents]
    loop.append(loop)
    return loop


def freed():
    scrape = collect()
    return scrape.value("gc_collected_tensors_total"), scrape.value("gc_freed_bytes_total")


@pytest.mark.usefixtures("manual_gc")
class TestWhatIsFreed:
    @pytest.mark.parametrize("generation", [0, 1, 2])
    def test_is_exact_in_each_generation(self, generation):
        instrument()
        dropped = cycle(torch.zeros(1000), torch.zeros(10, 10, dtype=torch.int64))
        if generation:
            gc.collect(generation - 1)
        del dropped
        gc.collect(generation)
        assert freed() == (2, 4 * 1000 + 8 * 100)

    def test_is_exact_time_after_time(self):
        instrument()
        for _ in range(5):
            cycle(torch.zeros(256))
            gc.collect()
        assert freed() == (5, 5 * 1024)

    def test_counts_a_storage_once_and_only_when_it_dies(self):
        instrument()
        live, array, shared = torch.zeros(1000), np.zeros(1000), torch.zeros(500)
        cycle(live, live[:10], torch.from_numpy(array), shared, shared[1:], shared.detach())
        del shared
        gc.collect()
        assert freed() == (5, 4 * 500)

    def test_leaves_out_what_reference_counting_frees(self):
        instrument()
        torch.zeros(1000)
        gc.collect()
        assert freed() == (0, 0)

    def test_keeps_nothing_alive(self):
        instrument()
        for generation in (0, 1, 2):
            tensor = torch.zeros(1)
            gc.collect(generation)
            assert weakref.getweakrefcount(tensor) == 0
            reference = weakref.ref(tensor)
            del tensor
            assert reference() is None

    def test_leaves_out_what_another_thread_frees_meanwhile(self):
        instrument()
        held = [torch.zeros(1000)]

        class Slow:
            def __del__(self):
                thread = threading.Thread(target=held.clear)
                thread.start()
                thread.join()

        cycle(Slow(), torch.zeros(1))
        gc.collect()
        assert not held
        assert freed() == (1, 4)

    def test_sparse_and_meta_tensors_cost_their_bytes_and_one_warning(self, polled, warnings):
        instrument()
        for _ in range(2):
            cycle(torch.eye(9).to_sparse(), torch.empty(10**9, device="meta"), torch.zeros(2))
            gc.collect()
            polled()
        assert freed() == (6, 16)
        assert len(warnings()) == 1
        assert "sparse or meta" in warnings()[0]

    def test_fake_tensors_hold_no_bytes(self):
        with FakeTensorMode():
            dropped = cycle(torch.empty(10**9))
        instrument()
        del dropped
        gc.collect()
        assert freed() == (1, 0)

    def test_is_found_among_more_objects_than_are_looked_at(self, monkeypatch):
        monkeypatch.setattr(census, "MAX_OBJECTS", 1000)
        instrument()
        too_old = cycle(torch.zeros(1000))
        gc.collect(1)
        heap = [[] for _ in range(5000)]
        recent = cycle(torch.zeros(10))
        gc.collect(1)
        del too_old, recent
        gc.collect()
        assert len(heap) == 5000
        assert freed() == (1, 40)

    def test_is_unknown_if_torch_has_changed(self, monkeypatch, polled, warnings):
        monkeypatch.delattr(torch._C, "DisableTorchFunction")
        instrument()
        for _ in range(2):
            gc.collect()
            scrape = polled()
        assert freed() == (None, None)
        assert scrape.value("gc_pause_seconds_count") == scrape.value("gc_cycles_total") == 2
        assert scrape.value("exporter_errors_total", kind="integration") == len(warnings()) == 1


@pytest.mark.usefixtures("manual_gc")
def test_each_pause_is_timed_and_the_gauges_are_absent(now):
    class Slow:
        def __del__(self):
            now.seconds += 0.25

    instrument()
    cycle(Slow())
    for generation in (0, 1, 2):
        gc.collect(generation)
    scrape = collect()
    assert scrape.value("gc_cycles_total", name="python") == 3
    assert scrape.value("gc_pause_seconds_count") == 3
    assert scrape.value("gc_pause_seconds_sum") == 0.25
    for gauge in ("tensors", "reachable_tensors", "pinned_tensors", "retained_tensors"):
        assert scrape.value(f"gc_{gauge}") is None


@pytest.mark.usefixtures("manual_gc")
def test_the_census_keeps_to_its_share_of_the_time(now, monkeypatch):
    scans = []

    def slow_scan(self, *generations):
        scans.append(0.005)
        now.seconds += 0.005

    monkeypatch.setattr(census.Census, "add", slow_scan)
    instrument()
    for _ in range(1000):
        now.seconds += 0.1
        gc.collect(0)
    assert sum(scans) == pytest.approx(0.02 + 100 * garbage.SHARE, abs=0.006)
    assert collect().value("gc_pause_seconds_count") == 1000


@pytest.fixture
def constant_gc(monkeypatch):
    monkeypatch.setattr(garbage._Budget, "allows", lambda *_: True)
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(2, 5, 10**9)
    sys.setswitchinterval(1e-5)
    instrument()
    yield
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("constant_gc")
class TestTheCensusDisturbsNothing:
    def test_in_a_thread_that_builds_tuples(self):
        done = threading.Event()

        def collect_often():
            while not done.is_set():
                gc.collect(1)

        thread = threading.Thread(target=collect_often)
        thread.start()
        try:
            assert all(len(tuple([n] for n in range(200))) == 200 for _ in range(100))
        finally:
            done.set()
            thread.join()

    def test_in_saving_and_swapping_tensors(self):
        for _ in range(30):
            model, file = torch.nn.Linear(3, 3), io.BytesIO()
            torch.save(model.state_dict(), file)
            file.seek(0)
            assert torch.equal(torch.load(file)["bias"], model.bias)
            torch.utils.swap_tensors(model.weight, model.bias)

    def test_in_a_function_mode_or_vmap(self, polled):
        calls = []

        class Recording(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                calls.append(function)
                return function(*args, **(kwargs or {}))

        with Recording():
            zeros = torch.zeros(3, 2)
            gc.collect(0)
        assert calls == [torch.zeros]
        assert torch.vmap(lambda row: (gc.collect(0), row + 1)[1])(zeros).sum() == 6
        assert polled().value("exporter_errors_total", kind="integration") == 0
