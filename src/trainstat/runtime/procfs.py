"""Reading Linux's `/proc`. Each function raises OSError where there is none, or no such process."""

import os

from trainstat.model.identity import Process

# Positions in the list that `stat` returns: three less than the field numbers in proc(5).
STATE, PARENT, CPU_TICKS, STARTED, EXIT_CODE = 0, 1, slice(11, 15), 19, 49


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def numbers(path: str) -> dict[bytes, int]:
    """A file of lines such as `oom_kill 2` or `Rss: 40 kB`."""
    lines = (line.split() for line in read(path).splitlines())
    return {w[0].rstrip(b":"): int(w[1]) for w in lines if len(w) > 1 and w[1].isdigit()}


def stat(pid: int | str) -> list[bytes]:
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def size(status: bytes, field: bytes) -> int:
    """One line of a `status` file, in bytes. A process that has ended has none, and gives 0."""
    return 1024 * int(status.partition(field)[2].partition(b"kB")[0] or 0)


def resident_bytes(pid: int | str) -> int:
    """Without the pages of mapped files, such as a data set's, which the kernel can take back."""
    status = read(f"/proc/{pid}/status")
    return size(status, b"VmRSS:") - size(status, b"RssFile:")


def identify(pid: int) -> Process:
    return Process(pid, int(stat(pid)[STARTED]), os.readlink(f"/proc/{pid}/ns/pid"))
