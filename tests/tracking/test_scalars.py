import math
import sys
from fractions import Fraction
from types import ModuleType

import numpy as np
import pytest

import trainstat
from tests.support.scrape import collect
from trainstat import log, progress
from trainstat.tracking.scalars import MAX_KEYS


def scalars(name="default"):
    return collect().by("key", "training_scalar", name=name)


def test_the_latest_value_of_each_key_is_shown():
    values = {"loss": 2.0, "lr": 1}
    for values["loss"] in (3.0, 0.5):
        log(values)
    values["loss"] = 9.0
    log({"a": np.float32(0.25), "b": np.ones((1, 1)), "c": Fraction(1, 2)}, name="eval")
    assert (scalars(), scalars("eval")) == ({"loss": 0.5, "lr": 1}, {"a": 0.25, "b": 1, "c": 0.5})
    assert collect().by("key", "training_nonfinite_total", name="default") == {"loss": 0, "lr": 0}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_between_two_scrapes_is_counted(bad):
    for step in range(1000):
        log({"loss": bad if step == 400 else 1.0, "huge": 1e308, "also": 1e308})
    assert collect().by("key", "training_nonfinite_total") == {"loss": 1, "huge": 0, "also": 0}
    log({"loss": bad})
    assert "loss" not in scalars()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("bad", value) for value in ("0.5", None, True, [1.0], np.ones(2), 1j, 10**400)],
        *[(key, 1.0) for key in ("", 7, None, ("a",), "k" * 2000)],
    ],
)
def test_a_bad_value_or_key_costs_only_itself_and_one_warning(caplog, key, value):
    for _ in range(3):
        log({key: value, "loss": 1.0})
    assert scalars() == {"loss": 1}
    assert [repr(key)[:50] in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("arguments", [(0.5,), (None,), ({"a": 1.0}, ""), ({"a": 1.0}, [])])
def test_a_bad_call_never_raises(caplog, arguments):
    log(*arguments)
    assert collect().select("training_scalar") == []
    assert len(caplog.messages) == 1


def test_keys_are_capped_until_the_name_is_removed(caplog):
    log({f"k{index}": 1.0 for index in range(MAX_KEYS + 2)})
    assert len(scalars()) == MAX_KEYS >= 64
    assert [f"'k{MAX_KEYS}'" in message for message in caplog.messages] == [True]
    trainstat.remove("default")
    log({"k0": 2.0, "new": 2.0})
    assert scalars() == {"k0": 2, "new": 2}


def steps():
    return [collect().value(f"training_{what}") for what in ("global_step", "planned_steps")]


def test_progress_keeps_its_total():
    progress(np.int64(5))
    assert steps() == [5, None]
    progress(6, total=1e4)
    progress(7)
    assert steps() == [7, 10_000]


@pytest.mark.parametrize("bad", [-1, 0.5, math.inf, "3"])
def test_a_bad_step_or_total_costs_only_itself(caplog, bad):
    progress(bad, total=10)
    assert steps() == [None, 10]
    progress(3, total=bad)
    assert steps() == [3, 10]
    assert len(caplog.messages) == 2


def test_ranks_per_sample_come_from_the_call_or_else_the_variable(monkeypatch):
    monkeypatch.setenv("TRAINSTAT_RANKS_PER_SAMPLE", "4")
    for stated, shown in ((None, 4), (2, 2)):
        trainstat.step(8)
        if stated:
            trainstat.ranks_per_sample(stated)
        with trainstat.start(port=0):
            assert collect().value("training_ranks_per_sample") == shown
            assert collect().value("training_samples_total") == 8
    with pytest.raises(ValueError, match="1 or more"):
        trainstat.ranks_per_sample(0)


def test_a_torch_that_is_half_imported_is_no_obstacle(monkeypatch, caplog):
    for name in ("torch", "torch.compiler"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    with trainstat.phase("data"):
        log({"loss": 1})
        progress(2)
    assert (scalars(), steps(), caplog.messages) == ({"loss": 1}, [2, None], [])
