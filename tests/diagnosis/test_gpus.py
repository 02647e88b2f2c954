"""Hangs of ranks that have GPUs, in the cases that are rare in a real job."""

import pytest

from tests.diagnosis.made_up import MadeUp
from trainstat.model.snapshot import Device

AT_COLLECTIVE, UNSEEN = Device("communication", is_busy=True), Device()
IN_KERNEL, IN_GRAPH = Device("forward", is_busy=True), Device("cuda_graph", is_busy=True)


def stalled(clock, devices, phase="backward", pending=3, size=None):
    run = MadeUp(clock, len(devices), size)
    run.train(20)
    for line, (rank, device) in enumerate(zip(run.ranks, devices, strict=True)):
        rank.stands(phase, line=line > 0, device=device, node_ranks=len(devices))
        rank.pending = pending
    return run


@pytest.mark.parametrize(
    ("devices", "rank", "reason"),
    [
        ([AT_COLLECTIVE, IN_KERNEL, UNSEEN], "1", "device"),
        ([IN_GRAPH, IN_KERNEL, IN_GRAPH], "1", "device"),
        ([AT_COLLECTIVE, UNSEEN, AT_COLLECTIVE], "1", None),
        ([AT_COLLECTIVE] * 3, None, None),  # rank 0's host stands at another line
        ([IN_KERNEL, IN_KERNEL, AT_COLLECTIVE], None, None),
        ([UNSEEN] * 3, None, None),
        ([IN_GRAPH] * 3, None, None),
    ],
)
def test_a_rank_is_named_only_on_the_evidence_of_the_devices(clock, devices, rank, reason):
    run = stalled(clock, devices)
    run.stall(44)
    assert [(f.cause, f.rank, f.reason) for f in run.findings] == [("hang", rank, reason)]


def test_a_hung_kernel_is_named_on_one_of_several_machines(clock):
    run = stalled(clock, [AT_COLLECTIVE, IN_KERNEL], size=4)
    assert run.stall(44) == {("hang", "1", "forward")}


def test_a_lone_process_hangs_on_its_device(clock):
    run = stalled(clock, [IN_GRAPH], pending=0)
    assert (run.stall(44), run.findings[0].reason) == ({("hang", "0", "cuda_graph")}, "device")


def test_a_checkpoint_that_holds_the_gil_keeps_its_patience(clock):
    run = stalled(clock, [UNSEEN, AT_COLLECTIVE], phase="checkpoint", pending=0)

    def computes():
        run.ranks[0].cpu += 2

    run.stall(300, computes)
    assert not run.ever


def test_ranks_that_nccl_aborts_failed_because_of_the_one_that_died(clock):
    run = stalled(clock, [AT_COLLECTIVE, Device("data"), AT_COLLECTIVE])
    run.ranks[1].ends("signal", "SIGSEGV")
    run.stall(60)
    run.ranks[0].ends("signal", "SIGABRT"), run.ranks[2].ends("signal", "SIGABRT")
    assert {found[:2] for found in run.stall(2)} == {("crash", "1")}
    assert "Ranks 0 and 2 failed because of it." in run.message
