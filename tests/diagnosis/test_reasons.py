"""Why a rank failed or is slow, and the near misses."""

import errno
import os
from urllib.error import HTTPError

import pytest
from msgspec.structs import replace

from tests.cluster.machines import spread
from tests.diagnosis.made_up import MadeUp
from trainstat import catalog
from trainstat.model.gpu import Health, Incident
from trainstat.model.reasons import NEXT_STEPS
from trainstat.model.snapshot import Call, Point
from trainstat.node.history import History
from trainstat.runtime import account, cgroups, evidence
from trainstat.runtime import clock as real
from trainstat.runtime.cores import CoreWait

WORKER = "DataLoader worker (pid 7) is killed by signal: Killed. "
NCCL = "NCCL error in: ProcessGroupNCCL.cpp:3699, unhandled system error\nncclSystemError: "


def named(name, *arguments):
    return type(name, (RuntimeError,), {})(*arguments)


def system(number, *file):
    return OSError(number, os.strerror(number), *file)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError("out of memory"), "program"),
        (system(errno.ENOENT, "/dev/shm/data.bin"), "program"),
        (named("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB"), "device_memory"),
        (RuntimeError("CUDA error: out of memory"), "device_memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "device_memory"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "cuda_error"),
        (RuntimeError("CUDA error: device-side assert triggered"), "cuda_error"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "gpu_fault"),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected"), "gpu_fault"),
        (MemoryError(), "host_memory"),
        (system(errno.ENOMEM), "host_memory"),
        (system(errno.ENOSPC, "/data/x"), "disk_full"),
        (system(errno.EDQUOT), "disk_full"),
        (system(errno.ENOSPC, "/dev/shm/x"), "shared_memory"),
        (RuntimeError(f"{NCCL}Error while attaching to a peer"), None),
        (RuntimeError(WORKER), "loader_worker"),
        (system(errno.EHOSTUNREACH), "network"),
        (RuntimeError(f"{NCCL}NET/IB: Got completion from peer 192.0.2.2"), "network"),
        (RuntimeError(NCCL), None),
        (RuntimeError("[gloo/transport/tcp/pair.cc:1] Timed out waiting 1000ms for recv"), None),
        (named("DistStoreError", "wait timeout after 600000ms"), None),
        (system(errno.ECONNRESET), None),
        (system(errno.EIO), None),
        (system(errno.EROFS), None),
        (HTTPError("", 503, "busy", None, None), None),
        (RuntimeError("DataLoader timed out after 5 seconds"), None),
        (RuntimeError("No CUDA GPUs are available"), None),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access"), "cuda_error"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "device_memory"),
        (named("CheckpointException", "write", {3: (system(errno.ENOSPC), [])}), "disk_full"),
        (named("CheckpointException", "write", {3: (system(errno.EIO), [])}), None),
        (SystemExit(3), None),
    ],
    ids=repr,
)
def test_an_exception(error, reason):
    assert account.of_error(error).why == reason


@pytest.mark.parametrize(
    ("error", "reason"), [(SystemExit(1), "disk_full"), (NameError("typo"), "program")]
)
def test_the_exception_behind_another_counts_unless_its_handler_has_a_bug(error, reason):
    error.__context__ = system(errno.ENOSPC)
    assert account.of_error(error).why == reason


def test_only_a_recent_kill_for_memory_explains_a_dead_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_kills", type(evidence._kills)(maxlen=3))
    (counter := tmp_path / "memory.events").write_text("oom_kill 4\n")
    evidence.count_kills(str(counter))
    counter.write_text("oom_kill 5\n")
    assert account.of_error(RuntimeError(WORKER)).why == "host_memory"
    for _ in range(3):
        evidence.count_kills(str(counter))
    assert account.of_error(RuntimeError(WORKER)).why == "loader_worker"


@pytest.mark.optional
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not say")
@pytest.mark.parametrize("line", ["throttled_usec {}000000", "throttled_time {}000000000"])
def test_throttling_counts_as_waiting_for_a_core(tmp_path, monkeypatch, line):
    file, now = tmp_path / "cpu.stat", iter((0, 1000, 2000))
    monkeypatch.setattr(cgroups, "limited_cpu_counters", lambda: [str(file)])
    monkeypatch.setattr(
        "trainstat.runtime.cores.time", type("Time", (), {"monotonic": now.__next__})
    )
    wait, totals = CoreWait(), []
    for seconds in (50, 650, 9000):  # on many cores, it can be more than the time that has passed
        file.write_text(line.format(seconds))
        wait.read(os.getpid())
        totals.append(wait.total)
    assert totals == [0, 600, 1600]


def reason(run):
    run.found()
    [finding] = run.findings
    assert finding.reason is None or NEXT_STEPS[finding.reason][-30:] in finding.message
    return finding.cause, finding.rank, finding.reason


@pytest.fixture
def on_gpus(clock):
    """Each rank has a GPU, whose health the test sets by the rank's number."""
    health = {}
    run = MadeUp(clock, history=History(messages=True, gpus=lambda x: health.get(int(x), Health())))
    for number, rank in enumerate(run.ranks):
        rank.samples = [Point(catalog.DEVICE_INFO.name, {"device": "0", "uuid": str(number)}, 1)]
    run.train(20)
    return run, health


@pytest.mark.parametrize(
    ("why", "incident", "expected"),
    [
        ("cuda_error", ("had Xid 79", True), "gpu_fault"),
        (None, ("was lost", True), "gpu_fault"),
        ("cuda_error", ("had Xid 31", False), "cuda_error"),
        ("program", ("had Xid 79", True), "program"),
    ],
)
def test_broken_hardware_explains_what_nothing_else_does(on_gpus, why, incident, expected):
    run, health = on_gpus
    health[1] = Health((Incident(real.wall(), *incident),))
    run.ranks[1].ends("exception", "RuntimeError", why=why)
    run.stall(2)
    assert reason(run) == ("crash", "1", expected)
    assert run.message.endswith(f"Rank 1's GPU {incident[0]}.")


def test_neither_an_old_incident_nor_a_peers_counts(on_gpus):
    run, health = on_gpus
    health[0] = Health((Incident(real.wall(), "was lost", True),))
    health[1] = Health((Incident(real.wall() - 30, "was lost", True),))  # before the rank began
    run.ranks[1].ends("exception", "RuntimeError", why="cuda_error")
    run.stall(2)
    assert (reason(run), "GPU" in run.message) == (("crash", "1", "cuda_error"), False)


@pytest.mark.parametrize(("phase", "expected"), [("backward", "throttled"), ("data", None)])
def test_a_slowed_gpu_explains_only_slow_work_on_it(on_gpus, phase, expected):
    run, health = on_gpus
    run.ranks[1].work[phase] += 0.05
    run.train(50, lambda: health.update({1: Health((), Incident(real.wall(), "is hot", False))}))
    assert reason(run) == ("straggler", "1", expected)


@pytest.mark.parametrize(("shares", "expected"), [((0, 0.3, 0), "cpu"), ((0.3, 0.35, 0.3), None)])
def test_waiting_for_a_core_counts_beyond_what_the_peers_do(run, clock, shares, expected):
    def wait():
        for rank, share in zip(run.ranks, shares, strict=True):
            rank.samples = [Point(catalog.CORE_WAIT.name, {}, share * clock.now)]

    run.ranks[1].work["forward"] += 0.05
    run.train(60, wait)
    assert reason(run) == ("straggler", "1", expected)


def wait_in(run, histories):
    """Each rank's collectives, such as `barrier,barrier:1` for one in each of two groups."""
    for line, (rank, history) in enumerate(zip(run.ranks, histories.split(), strict=True)):
        groups = {"0": (), "1": ()}
        for order, call in enumerate(history.split(",")):
            name, _, group = call.partition(":")
            calls = groups[group or "0"]
            groups[group or "0"] = (*calls, Call(len(calls) + 1, name, f"train.py:{line}", order))
        rank.stands("communication", collectives=groups)
    run.stall(50)


@pytest.mark.parametrize(
    ("histories", "rank", "expected"),
    [
        ("a a b a", "2", "mismatch"),
        ("a,a,a a,b,a,a a,a a,a", "1", "mismatch"),  # their hosts have run ahead
        ("a,a a,a:1 a,a a,a", "1", "mismatch"),
        ("a,a a,a:1,a a,a a,a", "1", "mismatch"),
        ("a a b b", None, "mismatch"),
        ("a a a a", None, None),  # one collective, from different lines
        ("a,b a a a", None, None),  # one has come through, and the link to the others is down
        ("a,a:1,a a,a:1 a a", None, None),
    ],
)
def test_a_mismatch_across_machines(clock, histories, rank, expected):
    run = spread(clock, ahead=(0, 300))
    run.train(20)
    wait_in(run, histories)
    assert reason(run) == ("hang", rank, expected)
    assert not expected or run.message.count("at train.py:") == 2


def test_no_mismatch_is_told_from_part_of_a_job(clock):
    run = MadeUp(clock, 3, size=6)
    run.train(20)
    wait_in(run, "a a b")
    assert reason(run) == ("hang", None, None)


@pytest.mark.parametrize(("size", "expected"), [("3", "network"), ("6", None)])
def test_ranks_that_have_all_lost_each_other(run, size, expected):
    for rank in run.ranks:
        rank.identity = replace(rank.identity, world_size=size)
        rank.ends("exception", "RuntimeError", by_peer=True)
    run.stall(2)
    assert reason(run) == ("crash", None, expected)
