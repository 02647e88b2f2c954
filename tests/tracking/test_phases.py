import asyncio
import threading

import pytest

import trainstat
from tests.support.scrape import collect
from trainstat import phase, step, track
from trainstat.tracking.phases import MAX_USER_PHASES


def phases(registry=None):
    found = collect(registry).by("phase", "rank_phase_seconds_total")
    return {name: seconds for name, seconds in found.items() if seconds}


def training(metric, name="default"):
    return collect().value(f"training_{metric}", name=name)


def slowly(clock, count, seconds):
    for _ in range(count):
        clock.now += seconds
        yield 0


def test_track_alone_gives_startup_data_and_other(clock):
    clock.now += 7
    for _ in track(slowly(clock, 3, 1), samples=1):
        clock.now += 10
    clock.now += 100
    assert phases() == {"startup": 7, "data": 3, "other": 130}


def test_a_rank_with_no_loop_has_no_phases(clock):
    trainstat.record(trainstat.GcStats())
    trainstat.log({"loss": 1.0})
    trainstat.remove("other")
    clock.now += 1
    assert collect().select("rank_phase_seconds_total") == []


def test_the_innermost_phase_gets_the_time_and_an_open_one_keeps_counting(clock):
    step(1)
    with phase("rollout"):
        clock.now += 1
        with phase("forward"):
            clock.now += 2
            assert phases() == {"rollout": 1, "forward": 2}
            clock.now += 40
            assert phases() == {"rollout": 1, "forward": 42}
            assert collect().value("rank_last_progress_timestamp_seconds") == 1_800_000_001
        clock.now += 4
    assert phases() == {"rollout": 5, "forward": 42}


@pytest.mark.parametrize("outer", ["evaluation", "checkpoint"])
def test_evaluation_and_checkpoints_keep_all_but_communication(clock, outer):
    with phase(outer):
        for inner in ("data", "forward", "mine", "checkpoint", "evaluation", "communication"):
            with phase(inner):
                clock.now += 1
    assert phases() == {outer: 5, "communication": 1}


@pytest.mark.parametrize("loop", ["track", "step"])
def test_they_do_not_inflate_a_step(clock, loop):
    step(1) if loop == "step" else None
    for _ in track(range(2), samples=1) if loop == "track" else range(2):
        for name in ("mine", "evaluation", "checkpoint"):
            with phase(name):
                clock.now += 1 if name == "mine" else 100
        step(1) if loop == "step" else None
    assert training("step_duration_seconds_sum") == 2


def test_the_data_phase_is_a_step_loops_wait_and_an_inner_loops_wait_is_not(clock):
    for _ in range(3):
        with phase("data"):
            clock.now += 2
        list(track(slowly(clock, 1, 50), samples=1, name="inner"))
        clock.now += 1
        step(8)
    assert training("data_wait_seconds_total") == 6


def test_the_steps_of_an_evaluation_start_with_it(clock):
    for _ in range(2):
        clock.now += 5
        with phase("evaluation"):
            for _ in slowly(clock, 2, 0.25):
                step(8, name="eval")
    assert training("step_duration_seconds_sum", "eval") == 1
    assert training("samples_per_second", "eval") == 32


def test_it_decorates_functions_and_coroutines_and_closes_on_an_exception(clock):
    @phase("checkpoint")
    def save(seconds):
        clock.now += seconds
        raise OSError

    @phase("upload")
    async def upload():
        await asyncio.sleep(0)
        clock.now += 3
        return "done"

    with pytest.raises(OSError):  # noqa: PT011
        save(2)
    assert (asyncio.run(upload()), save.__name__) == ("done", "save")
    clock.now += 1
    assert phases() == {"checkpoint": 2, "upload": 3, "startup": 1}


def test_phases_may_end_in_any_order(clock):
    first, second = phase("checkpoint"), phase("mine")
    first.__enter__(), second.__enter__()
    clock.now += 1
    first.__exit__(None, None, None)
    clock.now += 2
    second.__exit__(None, None, None), second.__exit__(None, None, None)
    clock.now += 4
    assert phases() == {"checkpoint": 1, "mine": 2, "startup": 4}


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_only_the_training_thread_counts(clock):
    @phase("checkpoint")
    def save():
        clock.now += 5

    def train():
        for _ in track(range(2), samples=1):
            save()
            in_a_thread(save)

    in_a_thread(train)
    assert phases() == {"checkpoint": 10, "other": 10}


def test_no_phase_falls_while_another_thread_reads_and_they_add_up_to_the_life():
    done = threading.Event()

    def train():
        for _ in track(iter(done.is_set, True), samples=1):
            with phase("forward"):
                pass

    thread = threading.Thread(target=train)
    thread.start()
    try:
        readings = [phases() for _ in range(30)]
    finally:
        done.set()
        thread.join()
    for name in readings[-1]:
        series = [reading.get(name, 0) for reading in readings]
        assert series == sorted(series)
    before, scrape = sum(phases().values()), collect()
    life = scrape.value("rank_heartbeat_timestamp_seconds") - scrape.value(
        "rank_start_timestamp_seconds"
    )
    assert before - 0.25 < life < sum(phases().values()) + 0.25


@pytest.mark.parametrize("name", ["", None, 3, ["a"], "x" * 2000])
def test_a_bad_name_costs_one_warning_and_its_time_stays_outside(clock, caplog, name):
    step(1)
    for _ in range(2):
        with phase(name):
            clock.now += 1
    assert phases() == {"other": 2}
    assert [repr(name)[:50] in message for message in caplog.messages] == [True]


def test_a_decorator_that_cannot_time_leaves_the_function_working(caplog):
    @phase
    def unnamed(value):
        return value

    @phase("data")
    def generator():
        yield 1

    assert (unnamed(5), list(generator())) == (5, [1])
    assert len(caplog.messages) == 2


def test_user_phases_are_capped(clock, caplog):
    for index in range(MAX_USER_PHASES + 3):
        with phase(f"p{index}"):
            clock.now += 1
    assert len(phases()) == MAX_USER_PHASES + 1 > 16
    assert phases()["startup"] == 3
    assert [f"'p{MAX_USER_PHASES}'" in message for message in caplog.messages] == [True]


def test_a_registry_has_its_own_phases(clock):
    registry = trainstat.Registry()
    with registry.phase("checkpoint"):
        clock.now += 1
    assert (phases(registry), phases()) == ({"checkpoint": 1}, {})
