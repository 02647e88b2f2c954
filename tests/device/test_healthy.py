"""Unmodified jobs on GPUs with nothing wrong: no alarm, true figures, and no change."""

import os
import re
import subprocess
import sys

import pytest

from tests.device import alerts
from tests.device.conftest import JOB, truth
from tests.support import free_port

pytestmark = pytest.mark.timeout(600)
POINTS = 0.05


@pytest.mark.parametrize(
    ("kind", "orders"),
    [
        *[("ddp", ""), ("ddp,item", ""), ("fsdp", ""), ("accelerate", ""), ("graph", "")],
        *[("ddp,reentrant", ""), ("ddp,compiled=50", ""), ("alone,workers=1", "")],
        ("ddp", "data:all"),  # the loader is slow, but the GPU has work meanwhile
    ],
)
def test_a_healthy_job_raises_nothing_and_its_figures_are_true(
    start, device, tmp_path, kind, orders
):
    with start(f"{kind},long", orders) as job:
        while not (ranks := job.until(job.ranks)) or min(r["step"] or 0 for r in ranks) < 20:
            job.finds_nothing(1)
        history = alerts.watch(job, tmp_path, lambda: job.finds_nothing(42))
        [run] = job.status()["runs"]
        truths = [truth(tmp_path, r["rank"]) for r in run["ranks"] if device == "simulator"]
    history.quiet()
    assert not any(rank["errors"] for rank in run["ranks"])
    for rank, true in zip(run["ranks"], truths, strict=False):
        assert true["violations"] == {}, true["stacks"]
        at_work = true["busy"] + true["waiting"] * ("compiled" not in kind)
        waited = true["idle_loading"] / (at_work + true["idle_loading"])
        assert rank["loops"][0]["data_wait_share"] == pytest.approx(waited, abs=POINTS)
        # The simulator's clock starts after torch is imported, which the rank's life includes.
        life = rank["heartbeat"] - rank["started"]
        # A host that lacks a core leaves its device idle within steps. Its peers wait meanwhile.
        in_steps = max(each["busy"] + each["waiting"] for each in truths)
        assert at_work / life - POINTS < run["goodput"] < in_steps / life + POINTS
        assert ("compiled" in kind) <= (rank["phases"].get("backward", 0) < 0.7)


def test_a_rank_that_evaluates_alone_is_no_hang(start, tmp_path):
    with start("ddp", "save:0 evaluate:0") as job:
        job.until(lambda: [rank["state"] for rank in job.ranks()][1:] == ["waiting"] * 2)
        history = alerts.watch(job, tmp_path, lambda: job.finds_nothing(35))
    history.quiet()


@pytest.mark.parametrize(
    "kind", ["ddp,item,reentrant", "fsdp", "accelerate", "graph", "alone,workers=1"]
)
def test_a_job_has_the_same_results_and_synchronisations(start, device, on_device, tmp_path, kind):
    def outcome(output, folder, ranks):
        truths = [truth(folder, rank) for rank in range(ranks) if device == "simulator"]
        counts = [(each["synchronisations"], each["violations"]) for each in truths]
        return sorted(re.findall("digest .*", output)), counts

    with start(f"{kind},steps=60", "save:all") as job:
        [run] = job.ended()["runs"]
    ranks, bare = len(run["ranks"]), tmp_path / "bare"
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    launcher = [*launcher, f"--master-port={free_port()}"] * (ranks > 1)
    command = [sys.executable, *launcher, *on_device, JOB, f"{kind},steps=60", job.orders]
    variables = {"SIMULATOR_TRUTH": str(bare), "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    digests, counts = outcome(output, bare, ranks)
    assert outcome(job.log.read_text(), tmp_path, ranks) == (digests, counts)
    assert (len(digests), any(violations for _, violations in counts)) == (ranks, False)
    warm_up = 11 if kind == "graph" else 0
    for rank, digest in zip(run["ranks"], digests, strict=True):
        assert (rank["step"], rank["loops"][0]["steps"]) == (60 + warm_up, 60 + warm_up)
        assert rank["loss"] == pytest.approx(float(digest.split()[-1]), abs=1e-6)


COUNTS_LOOKS = """
import torch
from trainstat.integrations.torch import instrument
from trainstat.integrations.torch.polls.device import follower
from trainstat.integrations.torch.step import forward

looks, look, marks, mark = [], forward._look_closely, [], follower.mark
forward._look_closely = lambda *args: looks.append(1) or look(*args)
follower.mark = lambda event: marks.append(type(event).__name__) or mark(event)
model = instrument(torch.nn.Linear(3, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(100, 3)), 2):
    loss = model(batch[0].cuda()).sum()
    (loss.to(WHERE) if marks else loss).backward()
    optimizer.step()
    latest = [name for name in marks if name != "Got"][-7:]
print(len(looks) < 25, *latest)
"""


@pytest.mark.parametrize("loss_on", ["cuda", "cpu"])
def test_the_short_way_marks_each_phase_on_the_device(loss_on, on_device, tmp_path):
    (program := tmp_path / "program.py").write_text(COUNTS_LOOKS.replace("WHERE", repr(loss_on)))
    output = subprocess.check_output([sys.executable, *on_device, program], text=True)
    step = ["Called", "Returned", "Backward", "BackwardEnded", "Entered", "Updated"]
    assert output.split() == ["True", "Asked", *step]
