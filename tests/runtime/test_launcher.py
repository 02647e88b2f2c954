import sys
import uuid
from types import SimpleNamespace

import pytest

import trainstat
from tests.support.examples import GC
from tests.support.scrape import scrape
from trainstat.runtime import launcher
from trainstat.runtime.launcher import resolve

SRUN = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
TORCHRUN = {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "TORCHELASTIC_RUN_ID": "none"}
LIGHTNING = {"LOCAL_RANK": "3", "NODE_RANK": "0", "WORLD_SIZE": "4"}
MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ("train", "0", None)),
        (TORCHRUN, ("train", "11", "16")),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "bert"}, ("bert", "11", "16")),
        (SRUN, ("77", "1", "2")),
        (SRUN | {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "0"}, ("70_0", "1", "2")),
        (SRUN | TORCHRUN | {"TORCHELASTIC_RUN_ID": "4711"}, ("77", "11", "16")),
        (MPI, ("train", "5", "8")),
        (SRUN | MPI, ("77", "5", "8")),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": str(uuid.UUID(int=2**127))}, ("train", "11", "16")),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "4"}, ("77", "3", "4")),
        (SRUN | {"PMIX_RANK": "3"}, ("77", "3", None)),
        (SRUN | {"PMIX_RANK": "1"}, ("77", "1", "2")),
        (LIGHTNING, ("train", "3", "4")),
        (SRUN | LIGHTNING, ("77", "3", "4")),
        (SRUN | LIGHTNING | {"WORLD_SIZE": "2"}, ("77", "1", "2")),
        (SRUN | {"RANK": "-1"}, ("77", "1", "2")),
    ],
)
def test_the_launcher_names_run_rank_and_world_size(monkeypatch, environment, expected):
    monkeypatch.setattr(sys, "argv", ["/jobs/train.py"])
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    found = resolve(None, None)
    assert (found.run, found.rank, found.world_size) == expected


@pytest.mark.parametrize(
    ("argv", "run"), [([], "python"), (["-c"], "python"), (["/src/pkg/__main__.py"], "pkg")]
)
def test_a_run_without_a_script_still_has_a_name(monkeypatch, argv, run):
    monkeypatch.setattr(sys, "argv", argv)
    assert resolve(None, None).run == run


def test_explicit_beats_torch_distributed_which_beats_the_environment(monkeypatch):
    group = SimpleNamespace(
        is_initialized=lambda: True, get_rank=lambda: 2, get_world_size=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    monkeypatch.setenv("RANK", "9")
    assert (resolve(None, None).rank, resolve(None, None).world_size) == ("2", "4")
    assert (resolve("mine", "7").run, resolve("mine", "7").rank) == ("mine", "7")


def test_identity_is_fixed_at_the_first_publication(monkeypatch, port):
    exporter = trainstat.start()
    assert exporter.flush(20)
    monkeypatch.setenv("RANK", "3")
    trainstat.record(GC)
    assert exporter.flush(20)
    monkeypatch.setenv("RANK", "4")
    assert exporter.flush(20)
    assert scrape(port).states() == {"3": "running"}


def test_on_lightnings_later_nodes_the_rank_waits_for_the_process_group(monkeypatch, port):
    for variable, value in (LIGHTNING | {"NODE_RANK": "1", "WORLD_SIZE": "8"}).items():
        monkeypatch.setenv(variable, value)
    trainstat.record(GC)
    exporter = trainstat.start()
    assert exporter.flush(20)
    assert scrape(port).states() == {"1.3": "running"}
    group = SimpleNamespace(
        is_initialized=lambda: True, get_rank=lambda: 7, get_world_size=lambda: 8
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert exporter.flush(20)
    assert scrape(port).states() == {"7": "running"}


def test_a_rank_keeps_the_number_of_a_group_that_it_has_left(monkeypatch):
    monkeypatch.setattr(launcher, "_left_group", None)
    with monkeypatch.context() as joined:
        joined.setattr(launcher, "_torch_rank", lambda: ("1", "2"))
        launcher.leaves_group()
    assert launcher.resolve(None, None).rank == "1"
