"""A rank that waits for a child process, which is a rank of another run."""

import pytest
from msgspec.structs import replace

from tests.diagnosis.made_up import MadeUp, stack
from tests.support import wait_for
from tests.support.scrape import scrape
from trainstat.model.stack import Frame


@pytest.fixture
def alone(clock):
    (run := MadeUp(clock, 1)).train(4)
    return run


def test_the_wait_may_take_any_time_and_a_hang_after_it_is_found(alone):
    (parent,) = alone.ranks
    for children, seconds in ((1, 700), (0, 30), (2, 100)):  # as between a sweep's trials
        parent.children = children
        alone.stall(seconds)
    parent.children = 0
    alone.stall(38)
    assert alone.ever == set()
    assert alone.stall(4) == {("hang", "0", "other")}


def test_a_hang_within_a_step_is_found_although_a_child_trains(alone):
    alone.ranks[0].children = 1
    alone.ranks[0].stands("forward")
    assert alone.stall(42) == {("hang", "0", "forward")}


@pytest.mark.parametrize(("cores", "found"), [(1, set()), (0, {("hang", "0", "other")})])
def test_a_child_that_has_yet_to_train_must_be_busy(alone, cores, found):
    (parent,) = alone.ranks
    frames = (*stack(5).frames[:1], Frame("/usr/lib/python3/subprocess.py", 9, "wait", True))
    parent.stands("other", stack=replace(stack(5), frames=frames))
    assert alone.stall(44, lambda: setattr(parent, "cpu", parent.cpu + 2 * cores)) == found


def test_the_others_may_wait_for_a_rank_that_waits_for_its_child(run):
    for rank in run.ranks[1:]:
        rank.stands("communication")
    run.ranks[0].children = 1
    run.stall(100)
    assert run.ever == set()


@pytest.mark.parametrize(
    ("launcher", "counts"),
    [
        ({}, ([1], [0])),
        ({"WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}, ([1], [0])),
        ({"WORLD_SIZE": 2}, ([], [])),
    ],
    ids=["alone", "torchrun", "they may be its peers"],
)
def test_a_rank_counts_its_children_that_are_ranks(jobs, port, launcher, counts):
    job = jobs.rank(**launcher)
    code = "import trainstat; trainstat.step(1); trainstat.start(rank=1).flush(20); input()"
    job.run(
        f"import subprocess; child = subprocess.Popen([sys.executable, '-c', {code!r}], stdin=-1)"
    )

    def counted():
        job.run("exporter.flush(20)")
        return [series.value for series in scrape(port).select("rank_child_ranks", rank="0")]

    wait_for(lambda: "1" in scrape(port).states())
    assert counted() == counts[0]
    job.run("child.communicate(b'\\n')")
    assert counted() == counts[1]
