import os
import time

import pytest

from tests.support.scrape import scrape
from trainstat.runtime import cgroups

MIB = 2**20


def measure(job, port, metric):
    assert job.run("result = exporter.flush(20)")
    return scrape(port).value(metric, rank="0")


def fork(code):
    """Run `code` in a child that lives until its parent ends, and wait for that."""
    return (
        "ready, alive = os.pipe(), os.pipe()\n"
        "if not os.fork():\n"
        f"    {code}\n"
        "    os.close(alive[1]); os.write(ready[1], b'!'); os.read(alive[0], 1); os._exit(0)\n"
        "os.read(ready[0], 1)"
    )


def test_pid_and_start_are_the_processes_own(jobs, port):
    before = time.time()
    job = jobs.rank()
    assert scrape(port).value("rank_pid") == job.process.pid
    assert before - 0.1 < scrape(port).value("rank_start_timestamp_seconds") < time.time()


@pytest.mark.full
def test_memory_has_the_workers_own_pages_but_no_other_ranks(jobs, port):
    job = jobs.rank()
    base = measure(job, port, "rank_memory_bytes")

    def added():
        return (measure(job, port, "rank_memory_bytes") - base) / MIB

    job.run("data = b'x' * 100 * 2**20")
    assert added() == pytest.approx(100, abs=15)
    job.run(fork("own = b'y' * 60 * 2**20"))
    assert added() == pytest.approx(160, abs=20)
    job.run(fork("own = b'y' * 90 * 2**20; trainstat.step(1); trainstat.start(rank=1).flush(20)"))
    assert added() == pytest.approx(160, abs=20)


@pytest.mark.full
def test_memory_leaves_out_a_mapped_data_set(jobs, port):
    with open(data := jobs.folder / "data", "wb") as file:
        file.truncate(100 * MIB)
    job = jobs.rank()
    base = measure(job, port, "rank_memory_bytes")
    job.run(f"import mmap; file = open({str(data)!r})")
    read = "data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); data.find(b'x')"
    job.run(fork(read))
    assert (measure(job, port, "rank_memory_bytes") - base) / MIB < 20
    job.run(read)
    assert (measure(job, port, "rank_memory_bytes") - base) / MIB < 20


@pytest.mark.full
def test_cpu_time_has_live_and_ended_workers_once(jobs, port):
    job = jobs.rank()
    base = measure(job, port, "rank_cpu_seconds_total")
    job.run(fork("while time.process_time() < 0.6: pass"))
    assert measure(job, port, "rank_cpu_seconds_total") - base == pytest.approx(0.7, abs=0.2)
    job.run("os.close(alive[1]); os.wait()")
    assert measure(job, port, "rank_cpu_seconds_total") - base == pytest.approx(0.7, abs=0.2)


@pytest.mark.parametrize(
    ("membership", "mount", "file"),
    [
        ("0::/pods/job/step", "/ {} rw - cgroup2 cgroup2 rw", "pods/job/memory.max"),
        ("0::/", "/ {} rw - cgroup2 cgroup2 rw", "memory.max"),
        ("4:memory:/pods/job\n0::/", "/pods {} rw - cgroup x rw,memory", "memory.limit_in_bytes"),
    ],
)
def test_the_limit_is_the_tightest_up_the_tree(tmp_path, membership, mount, file):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(membership)
    (tmp_path / "self/mountinfo").write_text("36 27 0:32 " + mount.format(tmp_path / "fs"))
    (tmp_path / "fs/pods/job/step").mkdir(parents=True)
    (tmp_path / "fs/pods/job/step/memory.max").write_text("max\n")
    folders = cgroups.folders(proc=str(tmp_path))
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert cgroups.memory_limit(folders) == machine
    (tmp_path / "fs" / file).write_text("4096\n")
    assert cgroups.memory_limit(folders) == 4096
