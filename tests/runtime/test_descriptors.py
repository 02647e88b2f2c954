"""A job that closes our descriptors, and gives their numbers to files of its own."""

import os
import socket

import pytest

from tests.support import wait_for
from tests.support.scrape import scrape
from trainstat.runtime.descriptors import Descriptor

# Each number that we hold now names one file of the job's.
TAKE_OVER = """
def is_ours(n):
    return n > 2 and os.path.exists(f"/proc/self/fd/{{n}}")
taken = [n for n in map(int, os.listdir("/proc/self/fd")) if n >= 64 and is_ours(n)]
checkpoint = os.open({path!r}, os.O_RDWR | os.O_CREAT)
os.write(checkpoint, b"weights")
for number in taken:
    os.dup2(checkpoint, number)
def intact():
    return all(os.path.sameopenfile(checkpoint, number) for number in taken)
result = len(taken)
"""
FORK = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
result = os.waitpid(os.fork() or os._exit(not intact()), 0)[1]
"""


def test_a_number_that_names_another_file_is_neither_used_nor_closed(tmp_path):
    descriptor = Descriptor(os.open(tmp_path / "ours", os.O_CREAT))
    number = descriptor.fileno()
    with open(tmp_path / "theirs", "w") as theirs:
        os.dup2(theirs.fileno(), number)
    with pytest.raises(OSError, match="Bad file descriptor"):
        descriptor.fileno()
    assert not descriptor.is_at(tmp_path / "ours")
    descriptor.close()
    del descriptor
    assert os.path.samestat(os.fstat(number), (tmp_path / "theirs").stat())
    os.close(number)


@pytest.mark.full
@pytest.mark.parametrize(
    "setting", [{}, {"TRAINSTAT_SERVE": "thread"}, {"TRAINSTAT_PORT": 0}], ids=str
)
def test_the_jobs_files_are_left_alone_and_the_rank_is_served_again(jobs, tmp_path, setting):
    job = jobs.rank(**setting)
    port = job.run("result = exporter.port")
    with socket.create_connection(("127.0.0.1", port)) as client:
        assert scrape(port).states() == {"0": "running"}  # so `client` has been accepted too
        assert job.run(TAKE_OVER.format(path=str(tmp_path / "checkpoint")))
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
    assert job.run(FORK) == 0
    job.run("trainstat.record(GcStats(freed_bytes=1))")
    wait_for(lambda: scrape(port).value("gc_freed_bytes_total") == 2)
    wait_for(lambda: scrape(port).states(run="job") == {"0": "running"})
    with open(tmp_path / "checkpoint", "r+") as checkpoint:
        os.lockf(checkpoint.fileno(), os.F_TEST, 0)
        assert job.run("exporter.close(); result = intact()")
        assert checkpoint.read() == "weights"
    assert (job.end(), job.warnings()) == (0, [])


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_a_rank_lives_on_after_closing_every_descriptor(jobs, port, mode):
    job = jobs.rank(TRAINSTAT_SERVE=mode)
    job.run("os.closerange(3, 65536); trainstat.record(GcStats(freed_bytes=1))")
    wait_for(lambda: scrape(port).value("gc_freed_bytes_total") == 2)
    assert scrape(port).states(run="job") == {"0": "running"}
    assert job.end() == 0
