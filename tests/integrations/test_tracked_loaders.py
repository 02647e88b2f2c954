"""Wherever a loader can be passed, a tracked one gives what the bare one does."""

import json
from pathlib import Path

from tests.integrations.torchrun import torchrun
from tests.support import ROOT

SAMPLES = {"prepared": 32, "prepared_stream": 32, "skipped": 20, "fabric": 32, "fitted": 64}
SAMPLES |= {"resumed": 20, "rebuilt_out_of_reach": 28}


def test_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with torchrun("-m", "tests.integrations.tracked_job", tmp_path, log=tmp_path / "log") as job:
        assert job.wait(400) == 0, (tmp_path / "log").read_text()
    for rank in "01":
        for case, result in json.loads(Path(tmp_path, f"{rank}.json").read_text()).items():
            assert result["track"] == result["bare"], case
            assert sum(map(len, result["bare"])) == SAMPLES[case], case
            expected = (None, 1) if case == "rebuilt_out_of_reach" else (SAMPLES[case], 0)
            assert (result["samples"], result["warnings"]) == expected, case
