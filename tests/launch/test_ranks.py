import pytest

from tests.support import wait_for
from tests.support.scrape import scrape
from tests.text.samples import GC, events
from trainstat.launch import ranks
from trainstat.launch.ranks import Ranks, Setup


@pytest.fixture
def export(port):
    """Export each text as an input of its own, and return the scrape."""
    inputs = []

    def run(*texts, offset=0):
        setup = Setup("bin/fit", None, offset, {"serve": "thread"})
        inputs.extend(Ranks(setup, f"{n}.log", n) for n in range(len(texts)))
        for each, text in zip(inputs, texts, strict=True):
            each.take(events(text), "log")
            each.publish()
            assert all(rank.lifetime.flush(30) for rank in each._ranks.values())
        return wait_for(lambda: scrape(port))

    yield run
    for each in inputs:
        each.close("finished")


def lines(*prefixes):
    return "".join(f"{prefix}{GC}\n" for prefix in prefixes)


def test_only_torchruns_local_numbers_are_offset(export):
    found = export(
        lines("", "[default0]:", "[default1]:", "3: ", "fit-1  | ", "1: [w0]:"), offset=8
    )
    expected = {"8": 2, "9": 1, "3": 1, "fit-1": 1, "1/w0": 1}
    assert found.by("rank", "gc_cycles_total", run="fit") == expected


def test_lines_without_a_prefix_belong_to_the_launchers_run_and_rank(export, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_PROCID", "5")
    assert export(GC).by("rank", "gc_cycles_total", run="77") == {"5": 1}


def test_two_writers_never_share_a_rank(export):
    found = export(lines("[a0]:", "[b0]:"), lines("", "[a0]:"))
    assert set(found.by("rank", "gc_cycles_total")) == {"0", "0.log/b0", "1", "1.log/a0"}


def test_records_past_the_limit_of_ranks_are_counted_as_faults(export, monkeypatch, caplog):
    monkeypatch.setattr(ranks, "MAX_RANKS", 2)
    found = export(lines(*(f"{rank}: " for rank in range(50))))
    assert set(found.by("rank", "gc_cycles_total")) == {"0", "1"}
    assert found.value("exporter_errors_total", kind="parse", rank="0") == 48
    assert len(caplog.messages) == ranks.MAX_REPORTS
    assert caplog.messages[-1].endswith("past 2 ranks; further ones are only counted")
