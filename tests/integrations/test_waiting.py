"""Under a real torchrun: who loses time where, who waits, and who failed first."""

import json
import subprocess
import sys

from tests.integrations.slow_job import EXTRA, SLOW_RANK, STEPS
from tests.integrations.torchrun import torchrun
from tests.support import ROOT, wait_for
from tests.support.scrape import scrape


def test_a_slow_ranks_time_is_in_its_phase_and_the_others_wait(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = "--nproc-per-node=3", "-m", "tests.integrations.slow_job", tmp_path
    with torchrun(*command, log=tmp_path / "log") as job:
        assert job.wait(500) == 0, (tmp_path / "log").read_text()
    extra = STEPS * EXTRA
    for rank in range(3):
        results, pending = json.loads((tmp_path / f"{rank}.json").read_text())
        for case, result in results.items():
            found, slept, slow = result["found"], result["slept"], case.split()[1]
            # A busy machine adds time to any phase, so the bounds are those that it cannot break.
            for phase, seconds in slept.items():
                assert found[phase] >= seconds - 0.001, (case, rank, phase)
            if rank != SLOW_RANK:
                assert found["communication"] > extra / 2 > found[slow] - slept[slow], (case, rank)
        for how, counts in pending.items():
            assert counts == {"during": [1, 1, 0] if rank == SLOW_RANK else None, "after": 0}, how


FAILING = """
import sys, time, torch, trainstat
from torch import distributed
from trainstat.integrations.torch import instrument

def train(rank, trial):
    trainstat.start(run=str(trial))
    instrument()
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}/{trial}", rank=rank, world_size=3)
    culprit = rank == trial % 3
    try:
        for step in trainstat.track(range(9), samples=1):
            if step == 2:
                trainstat.start().flush(60)
            if step == 3 and culprit:
                raise KeyError("secret")
            distributed.all_reduce(torch.ones(1))
    finally:
        distributed.destroy_process_group()
        time.sleep([0, 0.3, 300][trial // 3 % 3] * culprit)  # the last outlasts the launcher

for trial in range(20):
    try:
        torch.multiprocessing.start_processes(train, (trial,), nprocs=3, start_method="fork")
    except Exception:
        pass
"""


def test_the_first_failure_is_right_20_times_in_20_however_slow_its_clean_up(port, tmp_path, jobs):
    jobs.command("-m", "trainstat", "serve", "--linger", 600)
    wait_for(lambda: scrape(port))
    subprocess.run([sys.executable, "-c", FAILING, tmp_path], check=True, capture_output=True)
    wait_for(lambda: len(scrape(port).select("rank_exit_info")) == 60)
    found = scrape(port)
    assert "secret" not in found.text
    for trial in range(20):
        run, culprit = str(trial), str(trial % 3)
        times = found.by("rank", "rank_exit_timestamp_seconds", run=run)
        assert min(times, key=times.get) == culprit
        by_peer = found.by("rank", "rank_exit_caused_by_peer", run=run)
        reasons = {s.labels["rank"]: s.labels for s in found.select("rank_exit_info", run=run)}
        blamed = [r for r in reasons if reasons[r]["reason"] != "stopped" and not by_peer[r]]
        assert [(rank, reasons[rank]["detail"]) for rank in blamed] == [(culprit, "KeyError")]
