"""Each program returns its own count: the training loop, the evaluation loop and the updates."""

import itertools

import pytest

from tests.fold.script import FORWARD, OTHER_MODEL, OTHER_OPTIMIZER, Script
from trainstat import catalog
from trainstat.fold import events as e

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def epochs_with_evaluation(s):
    for _ in range(2):
        s.train()
        for size in s.batches((5, 2), loader=2):
            s.evaluate(size)
    return (20, 6, 2), (14, 4, 2), 6


@program
def batches_that_no_model_sees(s):
    list(s.batches([9] * 50))
    list(itertools.islice(s.batches([9] * 50), 20))
    for _ in range(3):
        s.step(8)
    return (24, 3, 0), None, 3


@program
def batches_skipped_to_resume(s):
    for size in itertools.islice(s.batches([4] * 2000 + [2]), 1998, None):
        s.step(size)
    return (10, 3, 1), None, 3


@program
def a_cycle_that_replays_the_first_epoch(s):
    for size in itertools.islice(itertools.cycle(s.batches()), 9):
        s.step(size)
    return (30, 9, 1), None, 9


@program
def an_unfinished_iterator_that_lives_on(s):
    s.step(s.draw(s.epoch()))
    s.train()
    s.train()
    return (24, 7, 2), None, 7


@program
def items_that_are_single_samples(s):
    for _ in s.batches((3, 3), unbatched=True):
        s.step(1)
    return (2, 2, 1), None, 2


@program
def items_that_the_model_does_not_confirm(s):
    for _ in s.batches((3, 3), unbatched=True):
        s.step(7)
    return (None, 2, 1), None, 2


@program
def pseudo_labels(s):
    for loader in (1, 2):
        for size in s.batches(loader=loader):
            s.evaluate(size)
            s.step(size)
    return (20, 6, 2), None, 6


@program
def pseudo_labels_with_no_loader(s):
    for _ in range(4):
        s.evaluate()
        s.step()
    return (16, 4, 0), None, 4


@program
def evaluation_with_no_loader(s):
    for _ in range(2):
        s.step()
        for _ in range(5):
            s.evaluate()
    return (8, 2, 0), (40, 10, 0), 2


@program
def generation_is_no_evaluation_loop(s):
    s.train()
    for length in range(5, 50):
        s.evaluate(2, length)
    return (10, 3, 1), None, 3


@program
def generation_on_a_loaders_batches(s):
    s.train()
    for size in s.batches((5, 2), loader=2):
        for length in range(5, 50):
            s.evaluate(size, length)
    return (10, 3, 1), (7, 2, 1), 3


@program
def an_evaluation_that_forgets_no_grad_and_eval(s):
    s.train()
    for size in s.batches([1] * 600, loader=2):
        s.forward(size)
    return (10, 3, 1), (600, 600, 1), 3


@program
def every_update_skipped(s):
    for index, size in enumerate(s.batches([4] * 500)):
        s.step(size) if index < 5 else s.forward(size)
    return (2000, 500, 1), None, 5


@program
def one_backward_pass_for_the_whole_loader(s):
    for _ in range(2):
        for size in s.batches():
            s.forward(size)
        s.backward()
        s.update()
    return (20, 6, 2), None, 2


@program
def one_batch_for_ever(s):
    s.draw(s.epoch())
    for _ in range(100):
        s.step()
    return (400, 100, 0), None, 100


@program
def a_sweep(s):
    for trial in range(50):
        for _ in range(4):
            s.step(model=trial, optimizer=trial)
    return (800, 200, 0), None, 200


@program
def two_models_in_turn_with_no_loader(s):
    for _ in range(5):
        s.step()
        s.step(model=OTHER_MODEL, optimizer=OTHER_OPTIMIZER)
    return (None, 5, 0), None, 5


@program
def updates_by_hand(s):
    for index, size in enumerate(s.batches()):
        s.forward(size)
        s.add(e.UpdatedByHand, 101) if index else None
        s.backward()
    s.add(e.UpdatedByHand, 101)
    return (10, 3, 1), None, 3


@program
def a_compiled_step(s):
    for _ in s.batches():
        s.backward()
    return (10, 3, 1), None, None


@program
def training_that_moves_to_another_thread(s):
    s.train()
    with s.on_thread(2):
        s.train()
        s.add(e.ThreadEnded)
    s.train()
    return (30, 9, 3), None, 9


@program
def a_thread_that_prefetches(s):
    batches = s.batches()
    for _ in range(3):
        with s.on_thread(2):
            size = next(batches)
        s.step(size)
    return (10, 3, 0), None, 3


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_counts_are_exact(name):
    expected = PROGRAMS[name](script := Script())
    result = script.read()
    assert (result.loop(), result.loop("eval"), result.updates) == expected
    assert sum(result.phases.values()) == script.time
    assert bool(result.state.books.warnings) == (expected[0][0] is None)


def test_pseudo_labels_are_part_of_the_step():
    PROGRAMS["pseudo_labels"](script := Script())
    result = script.read()
    assert result.phases["forward"] == 12 * FORWARD
    assert result.get(catalog.STEP_DURATION).sum == script.time


def test_the_time_spent_skipping_is_no_steps_own():
    PROGRAMS["batches_skipped_to_resume"](script := Script())
    result = script.read()
    assert (result.get(catalog.STEP_DURATION).sum, result.get(catalog.DATA_WAIT)) == (3333, 3)


def test_a_loop_is_active_from_its_first_backward_pass_until_its_loader_runs_out():
    script, seen = Script(), []
    for size in script.batches((4,)):
        script.step(size)
        seen.append(script.read(final=False).get(catalog.ACTIVE))
    assert [*seen, script.read(final=False).get(catalog.ACTIVE)] == [1, 0]


@pytest.mark.parametrize("role", ["train", "eval"])
def test_a_tracked_loop_takes_the_place_of_the_found_one(role):
    script = Script()
    for named in (None, "mine"):
        script.train(name=named if role == "train" else None)
        for size in script.batches((5,), loader=2, name=named if role == "eval" else None):
            script.evaluate(size)
    result = script.read()
    assert result.loop(role) is None
    assert result.loop("mine") == {"train": (10, 3, 1), "eval": (5, 1, 1)}[role]
    assert result.loop("train" if role == "eval" else "eval")[2] == 2


def test_nothing_is_counted_unless_loops_are_to_be_found():
    (script := Script(finds_loops=False)).train()
    result = script.read()
    assert (result.loop(), result.scalars) == (None, {})
    assert result.get(catalog.GLOBAL_STEP, "default") == 3
