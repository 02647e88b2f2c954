"""trainstat as users get it: installed into an empty environment, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT
from tests.support.scrape import scrape

TRAIN = """
import sys, torch
model = torch.nn.Linear(3, 1)
for batch in torch.utils.data.DataLoader(torch.ones(10, 3), 4):
    model(batch).sum().backward()
print(sys.modules["trainstat"].__file__)
"""


def run(*command, cwd, check=True):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # through an sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    shutil.copytree(ROOT / "src", folder / "src", symlinks=True)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *step, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_and_a_pytorch_job_run_once_installed(source, tmp_path, port, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "source").mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    install = (sys.executable, "-m", "pip", "--python", "venv", "install", "--no-compile")
    demo = (tmp_path / "venv/bin/trainstat", "demo", "--duration", 1)

    run(*install, source(tmp_path / "source"), cwd=tmp_path)
    without_numpy = run(*demo, cwd=tmp_path, check=False)
    assert without_numpy.returncode == 1
    assert without_numpy.stderr == "Error: the demo needs NumPy: pip install numpy\n"

    run(*install, "numpy", cwd=tmp_path)
    assert "epoch   1" in run(*demo, cwd=tmp_path).stdout
    assert scrape(port).states(run="demo") == {"0": "finished"}
    assert list(tmp_path.glob("venv/lib/*/site-packages/trainstat/py.typed"))

    # PyTorch is borrowed from this environment. A plain path does not bring its trainstat along.
    run(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path)
    for environment in ("other", "venv"):
        (packages,) = tmp_path.glob(f"{environment}/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    prefix = {
        "by-run": (tmp_path / "venv/bin/trainstat", "run", "--"),
        "by-variable": ("env", "TRAINSTAT_INSTRUMENT=1"),
    }
    for name, command in prefix.items():
        program = tmp_path / "venv/bin/python", "-c", TRAIN
        done = run("env", f"TRAINSTAT_RUN={name}", *command, *program, cwd=tmp_path)
        assert done.stdout.startswith(str(packages))
        assert scrape(port).value("training_samples_total", run=name) == 10

    done = run(*prefix["by-run"], "other/bin/python", "-c", "import torch", cwd=tmp_path)
    assert "trainstat: PyTorch is not measured in" in done.stderr
