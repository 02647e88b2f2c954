"""What a program can see of the wrapped functions is what it sees without trainstat."""

import json
import subprocess
import sys
from importlib.metadata import version

from tests.integrations.test_automatic import PROGRAMS, RUN


def test_core_pickles_signatures_warnings_scripts_and_lifetimes_are_the_same(tmp_path):
    def seen(*prefix):
        command = [*prefix, sys.executable, PROGRAMS / "observer.py", "seen.json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "trainstat: cannot measure" not in done.stderr
        return json.loads((tmp_path / "seen.json").read_text())

    measured, bare = seen(*RUN), seen()
    assert {"torch:save", "torch.nn:Module.__call__"} <= {*bare["pickled"]}
    assert {*bare.pop("pickled")} <= {*measured["pickled"]}
    assert len(bare["warnings"]["a module"]) == 6
    kept = [what for what, is_freed in bare["freed"].items() if not is_freed]
    is_older = [*map(int, version("torch").split(".")[:2])] < [2, 13]
    assert kept == [] or (is_older and kept == ["saved"])  # some keep a saved tensor themselves
    for kind in bare:
        assert measured[kind] == bare[kind]
