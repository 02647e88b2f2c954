import importlib
import sys
from importlib.machinery import ModuleSpec

import pytest

from trainstat.runtime.imports import when_imported


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_each_action_runs_once_on_the_whole_module(moment, tmp_path, monkeypatch):
    name, seen = f"imported_{moment}", []

    def wait(now):
        for _ in range(2 if now == moment else 0):
            when_imported(name, lambda: seen.append(sys.modules[name].last))

    (tmp_path / f"{name}.py").write_text("import sys; sys.wait('during'); last = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "wait", wait, raising=False)
    wait("before")
    module = importlib.import_module(name)
    wait("after")
    assert (seen, type(module.__spec__)) == ([1, 1], ModuleSpec)
