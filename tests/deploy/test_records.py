"""The recorded series that users may have built on."""

import re

from tests.deploy.history import BOTH, History, during
from tests.deploy.test_run_alerts import Rank, killed, play, slower, stopped, stuck, waiting
from tests.support import ROOT


def test_every_released_record_still_gives_values(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERY_SETUP", "1")
    history = History(tmp_path, [(BOTH, 30)], minutes=20, evaluation=30)
    play(history, *(Rank(step=step) for step in slower("forward", 0.2)))
    history.pool(1000, during(12, 20, 0.4, 0.02))
    history.gauge("gc_retained_tensors", 5, name="python")
    history.gauge("exporter_errors_total", 1, kind="otlp")
    history.gauge("rank_info", 1, host="node", version="1")
    history.gauge("rank_memory_bytes", lambda t: 2**30 * t)
    history.gauge("training_samples_per_second", 64, name="train")
    for part in ("sum", "count"):
        history.counter(f"training_forward_duration_seconds_{part}", 1, name="train")
    play(history, stuck("data"), waiting(), run="hung")
    play(history, stuck("other"), run="idle")
    play(history, stopped(), killed(10.5), run="cancelled")
    play(history, killed(), Rank(end=10), Rank(), run="failed")
    for rank in range(2):
        history.rank(run="old", rank=rank)
        history.loop(during(0, 5, 1, 0), run="old", rank=rank)
        history.gauge("training_collective_sequence", rank, run="old", rank=rank, name="default")
    history.ever_records(
        re.findall(r"^record (.*)", (ROOT / "tests/surface.txt").read_text(), re.M)
    )
