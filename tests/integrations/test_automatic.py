"""Unmodified programs, each run bare and under `trainstat run`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.integrations.programs.common import FLOPS
from tests.support import free_port, wait_for
from tests.support.scrape import scrape

PROGRAMS = Path(__file__).with_name("programs")
RUN = [sys.executable, "-m", "trainstat", "run", "--quiet", "--"]
TORCHRUN = "$PY -m torch.distributed.run --master-addr 127.0.0.1 --master-port $MASTER_PORT"
ACCELERATE = "$PY -m accelerate.commands.launch --main_process_ip 127.0.0.1"

# Those marked `core` need only torch, and also run on its lowest declared version.
COMMANDS = {
    "core: python": "exec $PY plain.py",
    "core: python -m": "exec $PY -m no_loader",
    "core: a script that sets PYTHONPATH": "$PY -c pass && PYTHONPATH=$SRC $PY gan.py",
    "core: torchrun": f"exec {TORCHRUN} --nproc-per-node 2 ddp.py ddp",
    "core: mp.spawn": "exec $PY ddp.py spawn",
    "ranks started by hand": "$PY ddp.py rank 1 & $PY ddp.py rank 0 && wait",
    "FSDP2 in a Slurm step": f"SLURM_PROCID=0 {TORCHRUN} --nproc-per-node 2 ddp.py fsdp",
    "accelerate launch": f"{ACCELERATE} --multi_gpu --num_processes 2 --num_machines 1 "
    "--main_process_port $MASTER_PORT --mixed_precision no --dynamo_backend no accelerated.py",
    "Lightning's ddp": "exec $PY lit.py ddp",
    "Lightning's ddp_spawn": "exec $PY lit.py ddp_spawn",
    "the Trainer": "exec $PY hub_trainer.py",
}


def launch(folder, command, prefix=(), **variables):
    shutil.copytree(PROGRAMS, folder)
    variables |= {"PY": sys.executable, "SRC": os.environ.get("PYTHONPATH", "")}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [*prefix, "sh", "-c", command],
        cwd=folder,
        env=os.environ | variables,
        stdout=pipe,
        stderr=pipe,
        text=True,
    )


def outcome(process, folder, warning=None):
    out, err = process.communicate(timeout=500)
    ours = [line for line in err.splitlines() if "trainstat" in line]
    assert len(ours) == bool(warning), err
    assert all(warning in line for line in ours), err
    saved = [*folder.glob("saved.pt"), *folder.glob("checkpoint-*/*.[ps][ta]*")]
    files = {path.relative_to(folder): path.read_bytes() for path in saved}
    return (process.returncode, sorted(out.splitlines()), files), err


@pytest.mark.parametrize("name", COMMANDS)
def test_results_are_identical_and_samples_exact(name, tmp_path, port, monkeypatch):
    monkeypatch.setenv("TRAINSTAT_LINGER", "500")
    bare = launch(tmp_path / "bare", COMMANDS[name])
    measured = launch(tmp_path / "measured", COMMANDS[name], RUN)
    expected, err = outcome(bare, tmp_path / "bare")
    assert expected[0] == (3 if name == "core: python" else 0), err
    has_flops = not ("no_loader" in COMMANDS[name] and version("torch").startswith("2.4."))
    warning = None if has_flops else "a compiled graph cannot be counted"
    assert outcome(measured, tmp_path / "measured", warning)[0] == expected

    results = [json.loads(line)["result"] for line in expected[1] if line.startswith('{"result')]
    assert len(results) == (2 if "ddp" in COMMANDS[name] or "accel" in name else 1)
    state = "died" if expected[0] else "finished"
    wait_for(lambda: scrape(port).states() == {str(result["rank"]): state for result in results})
    found = scrape(port)
    assert len(found.select("rank_info")) == len(results), "launchers and workers are no ranks"
    for result in results:
        rank = {"rank": str(result["rank"])}
        assert found.by("name", "training_samples_total", **rank) == result["samples"]
        flops = FLOPS + (2 * (2 + 2 + 3) if "gan.py" in COMMANDS[name] else 0)
        expected_flops = {"train": flops * result["samples"]["train"]} if has_flops else {}
        assert found.by("name", "training_flops_total", **rank) == expected_flops
        assert found.value("training_scalar", name="train", key="loss", **rank) is not None
        assert found.value("training_planned_steps", **rank) == result.get("planned")
        assert found.value("training_global_step", **rank) > 0
        assert found.value("training_forward_duration_seconds_count", **rank) > 0
        assert found.value("gc_pause_seconds_count", **rank) is not None
        compiled = result.get("graphs", {}).get("frames", {}).get("total")
        assert found.value("compile_runs_total", **rank) == compiled
        phases = found.by("phase", "rank_phase_seconds_total", **rank)
        assert phases.keys() >= {"startup", "forward", "backward", "optimizer", "other"}
        assert ("evaluation" in phases) == ("eval" in result["samples"])
        assert ("communication" in phases) == (len(results) > 1)
        assert sum(found.by("kind", "exporter_errors_total", **rank).values()) == 0
        assert len([s for s in found.samples if s.labels.get("rank") == rank["rank"]]) <= 170
    assert found.value("pool_hits_total") == (9 if "gan" in COMMANDS[name] else None)


TRAIN = """
import sys, torch
model = torch.nn.Linear(3, 1)
def train(batches):
    for batch in batches:
        model(batch).sum().backward()
loader = torch.utils.data.DataLoader(torch.ones(10, 3), 4)
"""


def run(code, prefix=RUN, **variables):
    command = [*prefix, sys.executable, "-c", TRAIN + code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def samples(port):
    return {
        (sample.labels["run"], sample.labels["name"]): sample.value
        for sample in scrape(port).select("training_samples_total")
    }


def test_one_variable_does_it_without_run(port):
    done = run("train(loader)", (), TRAINSTAT_INSTRUMENT="1", TRAINSTAT_RUN="pod")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert samples(port) == {("pod", "train"): 10}


@pytest.mark.parametrize("registry", ["None", "trainstat.Registry()"])
def test_a_programs_own_start_wins_and_nothing_counts_twice(port, registry):
    done = run(f"""
import trainstat
from torch import distributed
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
registry = {registry}
with trainstat.start(registry, run="first"):
    train((registry or trainstat).track(loader, name="mine"))
with trainstat.start(registry, run="second"):
    train(loader)
""")
    assert done.returncode == 0, done.stderr
    assert samples(port) == {("first", "mine"): 10, ("second", "train"): 10}
    assert len(scrape(port).select("rank_info")) == 2


@pytest.mark.parametrize("module", ["safetensors.torch", "pytorch_lightning"])
def test_a_framework_may_be_the_one_that_imports_torch(module):
    wrapped = "m.serialize_file" if "safe" in module else "m.Trainer._run"
    code = f"import {module} as m; print({wrapped}.__code__.co_filename)"
    done = subprocess.run([*RUN, sys.executable, "-c", code], capture_output=True, text=True)
    assert (Path(done.stdout.strip()).name, done.stderr) == ("like_importlib_bootstrap.py", "")


def test_a_changed_private_name_costs_its_probe_and_one_line(port, tmp_path):
    (tmp_path / "changed.py").write_text(
        "import torch.distributed as d\ndel d._broadcast_coalesced\n"
        "from trainstat.integrations import automatic\nautomatic.install()\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = run("import changed; train(loader)", (), PYTHONPATH=path)
    (line,) = done.stderr.splitlines()
    assert line.startswith("trainstat: cannot measure waiting for other ranks")
    assert samples(port) == {("python", "train"): 10}


@pytest.mark.parametrize("name", ["default", "train"])
def test_a_tracked_loader_in_lightning_counts_once(port, name):
    done = run(f"""
import lightning, trainstat
class Model(lightning.LightningModule):
    def training_step(self, batch):
        return model(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(model.parameters(), lr=0.1)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
trainer.fit(Model(), trainstat.track(loader, name={name!r}))
""")
    assert done.returncode == 0, done.stderr
    assert samples(port) == {("python", name): 20}
