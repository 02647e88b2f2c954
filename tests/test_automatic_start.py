import pytest

from tests.support import free_port, get, wait_for
from tests.support.jobs import on_demand_servers
from tests.support.scrape import scrape

AUTOMATIC = """
from trainstat.exporter import on_start, start_automatically
start_automatically(); start_automatically()
trainstat.step(3)
"""


def samples(port):
    return scrape(port).by("run", "training_samples_total")


@pytest.fixture
def job(jobs, port):
    job = jobs.python(TRAINSTAT_RUN="auto")
    job.run(AUTOMATIC)
    wait_for(lambda: samples(port) == {"auto": 3})
    return job


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("", {"auto": 7}), ("run='mine'", {"mine": 7}), ("own, run='mine'", {"mine": 1})],
)
def test_the_programs_start_takes_over(job, port, arguments, expected):
    assert job.log.read_text() == ""
    job.run(f"own = trainstat.Registry(); own.step(1); exporter = trainstat.start({arguments})")
    job.run("trainstat.step(4); start_automatically(); exporter.flush(20)")
    assert wait_for(lambda: samples(port)) == expected
    assert job.end() == 0
    assert scrape(port).by("run", "rank_info").keys() == expected.keys()
    assert job.warnings() == []


@pytest.mark.full
def test_the_programs_port_leaves_nothing_on_the_first(job, port):
    job.run(f"trainstat.start(port={(other := free_port())}, linger=0).flush(20)")
    assert samples(other) == {"auto": 3}
    wait_for(lambda: not on_demand_servers(port))


@pytest.mark.full
def test_the_programs_token_protects_the_port(job, port, tmp_path):
    (token := tmp_path / "token").write_text("word")
    job.run(f"trainstat.start(token_file={str(token)!r}).flush(20)")
    url = f"http://127.0.0.1:{port}/metrics"
    assert b'run="auto"' in wait_for(lambda: get(url, {"Authorization": "Bearer word"}))
    with pytest.raises(OSError, match="401"):
        get(url)


def test_a_bad_setting_is_one_warning(jobs):
    job = jobs.python(TRAINSTAT_LINGER="soon")
    job.run(AUTOMATIC)
    assert ["TRAINSTAT_LINGER" in warning for warning in job.warnings()] == [True]


def test_callbacks_hear_of_the_programs_own_starts(jobs):
    job = jobs.python(TRAINSTAT_PORT=0)
    job.run(AUTOMATIC + "early, late = [], []; on_start(early.append)")
    assert job.run("result = len(early)") == 0
    job.run("own = trainstat.Registry(); trainstat.start(own); trainstat.start(own)")
    assert job.run("on_start(late.append); result = early == late == [own._store]")
