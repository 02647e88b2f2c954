"""The same events, at the times at which a device reached them."""

import math

import pytest

from tests.fold.script import Script
from trainstat import catalog
from trainstat.fold import events as e

WORK = {e.Returned: 20, e.BackwardEnded: 2000, e.Updated: 200}  # the host takes 10, 100 and 1000
PER_STEP = {"forward": 20, "backward": 2000, "optimizer": 200}


def followed(script, work=WORK, until=math.inf, every=7):
    """Add a device's reports. It takes `work` to get to each kind of event from the one before."""
    events, script.events, marks, time = script.events, [e.Reached(0.0, 1, (), 0.0)], [], 0.0
    for index, event in enumerate(events):
        event.time += index * 1e-9  # no two come at once
        script.events.append(event)
        is_unmarked = isinstance(event, e.Got | e.Closed) or getattr(event, "phase", "") == "data"
        if not is_unmarked:
            time = max(event.time, time + work.get(type(event), 0))
            marks.append((event.time, time))
        if index % every == 0 or event is events[-1]:
            passed = tuple(mark for mark in marks if mark[1] <= until)
            del marks[: len(passed)]
            now = min(max(time, event.time), until)
            script.events.append(e.Reached(now, 1, passed, marks[0][0] if marks else now + 1e-10))
    return script


def phases(result, metric=catalog.DEVICE_SECONDS):
    return {p: round(s, 3) for p, s in result.labelled(metric, "").items() if round(s, 3)}


def trained(batches=4):
    (script := Script()).train((4,) * batches)
    return script


@pytest.mark.parametrize("every", [1, 7, 1000])
@pytest.mark.parametrize("cuts", [(), range(1, 60)])
def test_phases_steps_and_waits_are_the_devices_however_they_are_reported(every, cuts):
    result = followed(trained(), every=every).read(cuts)
    assert phases(result) == {"data": 1, "forward": 80, "backward": 8000, "optimizer": 800}
    steps = result.get(catalog.DEVICE_STEP_DURATION)
    assert (steps.counts[-1], steps.sum) == (4, pytest.approx(8881))
    assert result.get(catalog.DEVICE_DATA_WAIT) == pytest.approx(1)  # only the first finds it idle
    assert result.get(catalog.FORWARD_DURATION).sum == pytest.approx(80)
    assert phases(result, catalog.DEVICE_PHASE) == PER_STEP


def test_the_hosts_metrics_keep_their_meaning():
    alone, ahead = trained().read(), followed(trained()).read()
    assert phases(ahead, catalog.PHASE_SECONDS) == alone.phases
    assert ahead.loop() == alone.loop()
    assert ahead.get(catalog.DATA_WAIT) == pytest.approx(alone.get(catalog.DATA_WAIT))


def test_a_device_that_keeps_up_has_the_hosts_times():
    result = followed(trained(), work={}).read()
    assert phases(result) == phases(result, catalog.PHASE_SECONDS)


def test_a_device_that_stands_still_stays_in_its_phase():
    result = followed(trained(), until=3000).read()
    assert phases(result) == {"data": 1, "forward": 40, "backward": 2759, "optimizer": 200}
    assert (result.loop()[1], result.get(catalog.DEVICE_STEP_DURATION).counts[-1]) == (4, 1)


def test_a_step_shares_an_accumulations_update_and_leaves_out_evaluation():
    script = Script()
    for index, _ in enumerate(script.batches((4,) * 6)):
        script.forward(), script.backward()
        if index % 2:
            script.update()
            with script.phase("evaluation"):
                script.evaluate()
    result = followed(script).read()
    assert phases(result, catalog.DEVICE_PHASE) == PER_STEP | {"optimizer": 100}


def test_a_lost_device_has_no_figures():
    script = followed(trained())
    script.add(e.DeviceLost)
    result = script.read(cuts=[20])
    assert (phases(result), result.get(catalog.FORWARD_DURATION)) == ({}, None)
    assert result.loop() == (16, 4, 1)
