import pytest

from tests.fold.script import MODEL, OTHER_MODEL, Script
from trainstat import catalog
from trainstat.fold import events as e
from trainstat.fold.timeline import HANDOVER_SECONDS


def progress(script):
    return script.read(final=False).state.timeline.trainer.last


def test_an_evaluation_takes_back_its_time_unless_that_was_exported():
    phases = []
    for exported in (False, True):
        (script := Script()).train((4,))
        for size in script.batches((4, 4), loader=2):
            script.forward(size)  # with gradients, so that only its end shows what it was
        script.add(e.Read) if exported else None
        phases.append(script.read().phases)
    assert [(each.get("evaluation"), each["forward"]) for each in phases] == [(22, 10), (None, 30)]


def test_a_thread_that_is_started_to_carry_on_makes_progress():
    (script := Script()).train()
    stopped = script.time
    with script.on_thread(2):
        while script.time < stopped + 2 * HANDOVER_SECONDS:
            script.evaluate()
    assert progress(script) == script.time


@pytest.mark.parametrize("hung_in", [None, "forward"])
@pytest.mark.parametrize("work", ["calls a model", "saves"])
def test_a_thread_beside_the_training_thread_does_not_hide_its_hang(work, hung_in):
    def beside():
        with script.on_thread(2):
            script.forward(grad=False) if work == "calls a model" else None
            with script.phase("checkpoint", 5):
                pass

    script = Script()
    beside() if work == "calls a model" else None
    script.train()
    script.add(e.Entered, hung_in) if hung_in else None
    stopped = script.time
    for _ in range(50):
        beside()
    assert progress(script) == stopped
    assert script.read(final=False).state.timeline.phase == (hung_in or "other")


def test_an_ended_thread_leaves_no_phase_open_and_nothing_behind():
    script = Script()
    for thread in range(2, 50):
        with script.on_thread(thread):
            script.step()
            script.add(e.Entered, "mine")
            script.add(e.ThreadEnded)
    script.time += 7
    result = script.read()
    assert (result.phases["other"], result.state.lanes, result.state.finders) == (7, {}, {})


def test_forward_time_adds_up_all_calls_less_the_collectors_pauses():
    script = Script()
    for _ in range(2):
        script.forward(model=MODEL)
        script.add(e.Called, OTHER_MODEL)
        script.add(e.Collected, 3.0, after=3)
        script.add(e.Returned, 4, after=20)
        script.backward()
    times = script.read().get(catalog.FORWARD_DURATION)
    assert (times.counts[-1], times.sum) == (2, 60)
