"""The file that runs in every Python of a job. A stand-in torch keeps these tests quick."""

import os
import shutil
import subprocess
import sys

import pytest

from trainstat.launch import instrumenting

RUN = [sys.executable, "-m", "trainstat", "run"]
STATE = "import sys; print(sorted(sys.modules), sys.path)"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs code as `trainstat run` would, with a torch on which the probes cannot load."""
    (tmp_path / "torch.py").write_text("")
    inherited = os.environ.get("PYTHONPATH")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), inherited])))

    def run(code, *, instrument=True, program=(sys.executable,), **variables):
        environment = os.environ | instrumenting.environment(instrument) | variables
        done = subprocess.run(
            [*program, "-c", code], env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


def test_a_python_without_torch_loads_nothing_and_has_the_same_path(python):
    assert python(STATE) == python(STATE, instrument=False, TRAINSTAT_INSTRUMENT="")


def test_the_programs_own_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); value = 5")
    assert python("import sitecustomize; print(sitecustomize.value)") == (0, "mine\n5\n", "")


def test_where_it_cannot_measure_the_job_runs_on_with_one_line(python):
    again = "subprocess.run([sys.executable, '-c', 'import torch'])"
    looks = "import importlib.util as u; assert u.find_spec('torch').origin"
    status, out, err = python(
        f"{looks}; import subprocess, sys, torch; {again}; print(type(torch.__loader__).__name__)"
    )
    assert (status, out) == (0, "SourceFileLoader\n")
    (line,) = err.splitlines()
    assert line.startswith(f"trainstat: PyTorch is not measured in {sys.executable}")
    assert "TRAINSTAT_INSTRUMENT=0" in line


@pytest.mark.full
def test_the_same_in_an_environment_without_trainstat(python, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    path = os.pathsep.join([instrumenting._STARTUP, str(tmp_path)])
    status, _, err = python("import torch", program=[tmp_path / "bare/bin/python"], PYTHONPATH=path)
    assert (status, err.count("\n"), "No module named 'trainstat'" in err) == (0, 1, True)


@pytest.mark.optional
def test_python_2_is_left_alone(python):
    if not (program := shutil.which("python2")) or subprocess.call([program, "-c", ""]):
        pytest.skip("there is no python2")
    assert python("import torch; print(1)", program=[program]) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--no-instrument"], {}),
        ([], {"TRAINSTAT_DISABLED": "1"}),
        ([], {"TRAINSTAT_INSTRUMENT": "0"}),
    ],
)
def test_it_can_be_turned_off(python, options, variables):
    program = [*RUN, *options, "--", sys.executable]
    assert python("import torch", program=program, **variables) == (0, "", "")
