import asyncio
import copy
import pickle
import weakref
from collections import UserDict
from collections.abc import Sized
from typing import Protocol, runtime_checkable

import numpy as np
import pytest

from tests.support.scrape import collect
from trainstat import remove, step, track
from trainstat.store.store import DEFAULT

X, Y = np.zeros((32, 4)), np.zeros(7)


class Loader:
    """Batches that each take `wait` seconds to arrive."""

    batch_size = 32

    def __init__(self, clock, count, wait=0.0):
        self.clock, self.count, self.wait = clock, count, wait

    def __len__(self):
        return self.count

    def __iter__(self):
        for _ in range(self.count):
            self.clock.now += self.wait
            yield X, Y


def training(metric, name="default"):
    return collect().value(f"training_{metric}", name=name)


def test_track_measures_steps_samples_wait_and_epochs(clock):
    loader = track(Loader(clock, 4, wait=0.25), tokens=lambda batch: batch[0].size)
    for _ in range(2):
        for _ in loader:
            assert training("active") == 1
            clock.now += 0.75
    expected = {
        "samples_total": 256,
        "tokens_total": 1024,
        "data_wait_seconds_total": 2,
        "step_duration_seconds_count": 8,
        "step_duration_seconds_sum": 8,
        "epoch_duration_seconds_count": 2,
        "epoch_duration_seconds_sum": 8,
        "samples_per_second": 32,
        "batches_per_second": 1,
        "mean_batch_seconds": 1,
        "elapsed_seconds": 8,
        "last_step_timestamp_seconds": 1_800_000_008,
        "active": 0,
    }
    assert {metric: training(metric) for metric in expected} == expected
    assert training("peak_memory_bytes") > 2**20


def test_break_loses_no_step_and_ends_no_epoch(clock):
    for index, _ in enumerate(track(Loader(clock, 10))):
        clock.now += 1
        if index == 2:
            break
    assert training("step_duration_seconds_sum") == training("step_duration_seconds_count") == 3
    assert training("samples_total") == 96
    assert training("epoch_duration_seconds_count") == training("active") == 0


def test_a_spent_generator_adds_no_empty_epoch():
    batches = track(X for _ in range(3))
    assert next(batches) is X
    assert [len(list(batches)), len(list(batches))] == [2, 0]
    assert training("samples_total") == 96
    assert training("epoch_duration_seconds_count") == 1


@pytest.mark.parametrize("outer", ["track", "step"])
def test_an_inner_loop_does_not_count_toward_the_outer_step(clock, outer):
    def body():
        clock.now += 1
        for _ in track(Loader(clock, 2, wait=5), name="eval"):
            for _ in track(Loader(clock, 1, wait=3), name="innermost"):
                pass

    if outer == "track":
        for _ in track(Loader(clock, 2)):
            body()
    else:
        for _ in range(3):
            body()
            step(1)
    assert training("step_duration_seconds_sum") == 2
    assert training("mean_batch_seconds", "eval") == 5


def test_loops_that_advance_together_keep_their_own_time(clock):
    for _ in zip(track(Loader(clock, 3)), track(Loader(clock, 3), name="b"), strict=True):
        clock.now += 1
    assert training("step_duration_seconds_sum") == training("step_duration_seconds_sum", "b") == 3


def test_rates_follow_a_trailing_window_and_fall_to_zero_in_a_hang(clock):
    for seconds in [0.125] * 400 + [0.5] * 40:
        clock.now += seconds
        step(10)
    assert training("samples_per_second") == 20
    clock.now += 8
    assert 0 < training("samples_per_second") < 12
    clock.now += 8
    assert training("samples_per_second") == training("batches_per_second") == 0
    assert training("mean_batch_seconds") is None
    assert training("active") == 1


def test_a_slow_loop_keeps_its_rate_between_steps(clock):
    for _ in range(5):
        clock.now += 100
        step(200)
    clock.now += 90
    assert training("samples_per_second") == 2


def test_the_first_step_counts_its_samples_but_has_no_duration(clock):
    step(np.int64(8), tokens=64)
    assert (training("samples_total"), training("tokens_total")) == (8, 64)
    assert training("step_duration_seconds_count") == 0
    for unmeasured in ("samples_per_second", "data_wait_seconds_total"):
        assert training(unmeasured) is None


@pytest.mark.parametrize(
    "batch",
    [
        X,
        (X, Y),
        {"id": "a", "x": X, "y": Y},
        UserDict(x=X),
        [{"loss": np.float32(1), "inputs": (None, X)}, Y],
        (["a"] * 5000, X),
    ],
)
def test_samples_default_to_the_first_arrays_leading_dimension(batch):
    assert len(list(track([batch]))) == 1
    assert training("samples_total") == 32


def test_samples_are_absent_without_an_array(clock, caplog):
    endless = []
    endless.append(endless)
    for _ in track([(1, 2), "text", endless]):
        clock.now += 1
    assert training("samples_total") is training("samples_per_second") is None
    assert training("batches_per_second") == 1
    assert ["samples=" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("function", [lambda batch: batch["missing"], lambda _: -1, lambda _: 0.5])
def test_a_failing_count_costs_only_its_own_metric(function, caplog):
    assert len(list(track([X, X], tokens=function))) == 2
    assert (training("samples_total"), training("tokens_total")) == (64, None)
    assert collect().value("exporter_errors_total", kind="integration") == 2
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda: track(5), "iterable"),
        (lambda: track([], samples=-1), "samples"),
        (lambda: track([], tokens="many"), "tokens"),
        (lambda: step(1.5), "samples"),
        (lambda: step(1, tokens=-1), "tokens"),
    ],
)
def test_a_bad_argument_raises_at_once(call, culprit):
    with pytest.raises((TypeError, ValueError), match=culprit):
        call()


def test_the_wrapper_stands_in_for_its_loader(clock):
    loader = Loader(clock, 3)
    tracked = track(loader)
    assert (len(tracked), tracked.batch_size) == (3, 32)
    tracked.count = 5
    assert loader.count == 5
    assert not isinstance(track(iter([])), Sized)
    for copied in (copy.deepcopy(tracked), pickle.loads(pickle.dumps(tracked))):
        assert len(list(copied)) == 5
    assert training("samples_total") == 320


def test_the_source_sees_what_it_would_without_us():
    class Flaky:
        iterations = calls = 0

        def __iter__(self):
            self.iterations += 1
            return map(self.load, range(3))

        def load(self, index):
            return np.zeros(4 // (index - 1) ** 2)

    source = Flaky()
    batches = iter(track(source))
    assert source.iterations == 1
    batch = weakref.ref(next(batches))
    assert batch() is None
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert len(next(batches)) == 4
    assert training("samples_total") == 8


def test_next_and_for_share_one_epoch_over_an_iterator(clock):
    batches = track(iter([X] * 5))
    next(batches)
    for _ in batches:
        next(batches)
    clock.now += 1
    assert training("step_duration_seconds_count") == 5
    assert (training("epoch_duration_seconds_count"), training("active")) == (1, 0)


def test_indexing_and_the_iterators_own_methods_are_forwarded():
    class Resumable(list):
        def __iter__(self):
            return type("Iterator", (), members)()

    members = {"__next__": lambda _: X, "__len__": lambda _: 9, "state_dict": lambda _: {"at": 1}}
    tracked = track(Resumable([Y]))
    assert tracked[0] is Y
    assert (len(iter(tracked)), iter(tracked).state_dict()) == (9, {"at": 1})


@pytest.mark.parametrize("drop", [lambda: remove("default"), DEFAULT.clear])
def test_an_open_iterator_brings_only_new_batches_into_the_next_run(clock, drop):
    dropped, kept = iter(track([X] * 3)), iter(track([X] * 3))
    next(dropped), next(kept)
    drop()
    clock.now += 100
    del dropped
    assert [sample for sample in collect().samples if "name" in sample.labels] == []
    for _ in kept:
        clock.now += 1
    assert training("step_duration_seconds_sum") == training("elapsed_seconds") == 2
    assert training("epoch_duration_seconds_count") == training("active") == 0


def test_an_evaluations_rate_leaves_out_the_gaps_between_evaluations(clock):
    for _ in range(3):
        clock.now += 4.5
        for _ in track(Loader(clock, 4), name="eval"):
            clock.now += 0.125
    clock.now += 2
    assert training("samples_per_second", "eval") == 256


def test_concurrent_asyncio_loops_keep_their_own_time(clock):
    async def slow():
        for _ in track(Loader(clock, 1), name="slow"):
            for _ in range(8):
                await asyncio.sleep(0)

    async def fast():
        for _ in range(4):
            for _ in track(Loader(clock, 1, wait=1), name="fast"):
                await asyncio.sleep(0)

    async def both():
        await asyncio.gather(slow(), fast())

    asyncio.run(both())
    assert training("step_duration_seconds_sum", "slow") == 4


def test_the_wrapper_passes_for_its_loader(clock):
    @runtime_checkable
    class Stateful(Protocol):
        def state_dict(self): ...

    class Resumable(Loader):
        def state_dict(self):
            return {}

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.closed = True

    loader = Resumable(clock, 3)
    tracked = track(loader)
    assert isinstance(tracked, Resumable)
    assert isinstance(tracked, Stateful)
    assert not isinstance(track(Loader(clock, 3)), Stateful)
    assert vars(tracked) is vars(loader)
    with tracked as entered:
        assert len(list(entered)) == 3
    assert loader.closed
    assert len(list(type(tracked)(clock, 2))) == 2  # as Lightning rebuilds one
    assert training("samples_total") == 5 * 32


def test_dropping_the_wrapper_drops_its_loader_at_once(clock):
    loader = Loader(clock, 3)
    reference, tracked = weakref.ref(loader), track(loader)
    next(iter(tracked))
    del loader, tracked
    assert reference() is None
