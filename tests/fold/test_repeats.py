"""Like steps that are folded together give what they give one by one."""

import random
from functools import partial
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fold.script import MODEL, OTHER_MODEL, OTHER_OPTIMIZER, Script
from tests.fold.test_totals import ACTIONS, EPOCH, PHASE, few, flag, totals
from trainstat import catalog
from trainstat.fold import events as e
from trainstat.fold import repeats
from trainstat.fold.state import State

NAN = float("nan")


class Uneven(Script):
    """No two spans are equal, and all are whole, so that their sums are exact."""

    def __init__(self, finds_loops=True):
        self._random = random.Random(0)
        super().__init__(finds_loops)

    def add(self, kind, *fields, after=0, **named):
        super().add(kind, *fields, after=self._random.randrange(1, 10**4), **named)


def one_by_one(script):
    with mock.patch.object(repeats, "_runs", return_value=()):
        return script.read()


def events_applied(script):
    with mock.patch.object(State, "apply", autospec=True, side_effect=State.apply) as apply:
        script.read()
    return sum(len(call.args[1]) for call in apply.call_args_list)


def plain(s, step):
    s.forward()
    s.backward(loss=step, flops=7)
    s.update()


def tokens_a_loss_module_and_clipping(s, step):
    s.forward(length=8, tokens=32)
    s.add(e.Called, OTHER_MODEL, has_weights=False)
    s.add(e.Returned, None)
    s.backward(loss=step)
    with s.on_thread(0):
        s.add(e.Measured, "grad_norm", step)
    s.update()


def two_optimisers(s, step):
    s.step(loss=step)
    s.step(loss=-step, model=OTHER_MODEL, optimizer=OTHER_OPTIMIZER)


def pseudo_labels(s, step):
    s.evaluate()
    s.step()


def one_nan(s, step):
    s.step(loss=NAN if step == 50 else 1.0)


def a_phase(s, step):
    with s.phase("mine"):
        s.step()


def evaluation(s, step):
    s.evaluate()


def checkpoints(s, step):
    s.step()
    with s.phase("checkpoint"):
        pass


def all_nan(s, step):
    s.step(loss=NAN)


def waits_for_others(s, step):
    s.step()
    with s.phase("communication"):
        pass


def waits_twice(s, step):
    s.step()
    with s.phase("data"):
        pass


def no_backward_pass(s, step):
    s.forward()
    s.update()


def two_calls_on_ids(s, step):
    s.forward(tokens=8)
    s.forward(tokens=8)
    s.backward()


def evaluation_after_each_step(s, step):
    s.step()
    s.evaluate()


TOGETHER = plain, tokens_a_loss_module_and_clipping, one_nan, a_phase, evaluation
OTHERS = two_optimisers, pseudo_labels, checkpoints, all_nan, waits_for_others, waits_twice
OTHERS += no_backward_pass, two_calls_on_ids, evaluation_after_each_step


@pytest.mark.parametrize("name", [None, "train", "mine"])
@pytest.mark.parametrize("body", TOGETHER + OTHERS)
def test_a_long_loop(body, name):
    script = Uneven(finds_loops=name is None)
    script.train(name=name)
    for step, _ in enumerate(script.batches([4] * 100 + [2], loader=2, name=name)):
        body(script, float(step))
    script.add(e.Counted, "counted", 1)  # it takes what no loop has
    script.backward()
    ours, theirs = script.read(), one_by_one(script)
    assert totals(ours) == totals(theirs)
    assert ours.state.books.steps == theirs.state.books.steps
    assert body in OTHERS or events_applied(script) < len(script.events) / 5


@pytest.mark.parametrize("names", [(None, None), ("train", None)])
@pytest.mark.parametrize("cut", range(10))
def test_two_loaders_in_each_step(names, cut):
    script = Uneven(finds_loops=names[0] is None)
    loaders = (script.batches([n] * 100, loader=n, name=name) for n, name in enumerate(names, 1))
    for _ in zip(*loaders, strict=False):
        script.step()
    script.add(e.Counted, "counted", 1)
    with mock.patch.object(script, "read", partial(script.read, [50 + cut])):
        assert totals(script.read()) == totals(one_by_one(script))
        assert events_applied(script) < len(script.events) / 5


def test_a_step_that_settles_the_one_before_is_not_repeated():
    """The first step's tokens wait until the loop is known to be the tracked one."""
    script = Uneven()
    tracked, other = script.epoch(1, name="train"), script.epoch(2)
    for _ in range(20):
        script.draw(tracked)
        script.draw(other)
        script.forward(length=8, tokens=32)
        script.backward()
        script.update()
    assert script.read().get(catalog.TOKENS) == 20 * 32
    assert events_applied(script) < len(script.events) / 2


def test_a_tracked_loop_with_no_probes():
    script = Uneven(finds_loops=None)
    for _ in script.batches([4] * 100, name="mine"):
        pass
    assert totals(script.read()) == totals(one_by_one(script))
    assert events_applied(script) < 20


def test_a_named_model():
    script = Uneven(finds_loops=False)
    script.add(e.Named, "mine", MODEL)
    script.train([4] * 100, name="mine")
    assert totals(script.read()) == totals(one_by_one(script))
    assert events_applied(script) < 50


PARTS = st.one_of(
    st.tuples(st.just("forward"), few, few, flag, flag, few, st.none() | few),
    st.tuples(st.just("backward"), st.none() | few, st.just(0), st.just(()) | st.tuples(few), few),
    st.tuples(st.sampled_from(["backward", "step", "evaluate", "forward"])),
    st.tuples(st.just("update"), few),
    st.tuples(st.just("draw"), EPOCH),
    st.tuples(st.just("add"), st.sampled_from([e.Entered, e.Left]), PHASE),
)
AROUND = st.lists(
    ACTIONS | st.tuples(st.just("add"), st.just(e.Named), st.just("m"), few), max_size=5
)
LOOP = st.tuples(AROUND, EPOCH, st.lists(PARTS, max_size=5), st.integers(7, 12))


@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
@given(st.sampled_from([True, True, False, None]), st.lists(LOOP, min_size=1, max_size=3), AROUND)
def test_any_loops(finds_loops, loops, after):
    script, actions = Uneven(finds_loops), []
    for before, epoch, body, steps in loops:
        actions += [*before, *[("draw", epoch), *body] * steps]
    for action, *arguments in [*actions, *after]:
        getattr(script, action)(*arguments)
    ours, theirs = script.read(), one_by_one(script)
    assert totals(ours) == totals(theirs)
    assert ours.state.books.warnings == theirs.state.books.warnings
