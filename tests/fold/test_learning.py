import math

from tests.fold.script import OTHER_MODEL, OTHER_OPTIMIZER, Script
from trainstat import catalog
from trainstat.fold import events as e


def test_each_update_on_one_batch_has_the_same_key():
    script = Script()
    script.draw(script.epoch())
    for loss in (3.0, 2.0, 1.0):
        script.step(loss=loss)
    assert script.read().scalars == {"loss": 1, "lr": 0.1}


def test_the_losses_of_one_step_have_a_key_each():
    script = Script()
    for _ in script.batches():
        script.step(loss=1.0)
        script.step(loss=2.0, model=OTHER_MODEL, optimizer=OTHER_OPTIMIZER)
    assert script.read().scalars == {"loss": 1, "loss_2": 2, "lr": 0.1}


def test_a_loss_from_a_device_keeps_its_key_however_late_it_arrives():
    script = Script()
    for step, _ in enumerate(script.batches()):
        script.forward()
        script.backward(None, 2 * step + 1), script.backward(None, 2 * step + 2)
        script.update()
    assert script.read().scalars == {"lr": 0.1}
    for ticket, loss in enumerate([math.nan, 0.0, 0.0, 0.0, 5.0, 6.0], 1):
        script.add(e.Arrived, ticket, loss)
    result = script.read()
    assert result.scalars == {"loss": 5, "loss_2": 6, "lr": 0.1}
    assert result.labelled(catalog.NONFINITE, "train")["loss"] == 1


def test_what_the_program_reports_itself_is_taken_back():
    (script := Script()).train()
    script.add(e.Claimed, "mine", "loss"), script.add(e.Claimed, "mine", e.GLOBAL_STEP)
    result = script.read()
    assert (result.scalars, result.updates) == ({"lr": 0.1}, None)


def test_a_frameworks_parts_add_up_and_its_log_cannot_hide_a_nan():
    def step(number, *losses):
        for loss in losses:
            script.backward(loss)
        script.add(e.Stated, number, 9)
        return script.read(final=False).scalars.get("loss")

    (script := Script()).add(e.Framework, True, sums_losses=True)
    assert step(1, *[0.25] * 20) == 5
    script.add(e.Logged, "loss", 7.0)
    assert (step(2, 1.0, 1.0), step(3, 1.0, math.nan)) == (7, None)
    script.add(e.Logged, "loss", 6.0)
    assert step(4, 1.0) is None
    script.add(e.Logged, "loss", 5.0)
    assert step(5, 1.0) == 5


def test_plain_updates_go_on_from_a_frameworks_count():
    script = Script()
    script.add(e.Framework, True), script.add(e.Stated, 40), script.add(e.Framework, False)
    script.train()
    assert script.read().updates == 43
