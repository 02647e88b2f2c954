"""Thresholds, and facts on their way through metrics."""

import pytest
from msgspec.structs import replace

import trainstat
from tests.cluster.machines import hang
from tests.diagnosis.made_up import MadeUp
from tests.diagnosis.test_trends import request
from tests.support import servers, wait_for
from tests.support.scrape import Scrape
from trainstat.cluster.sampled import Sampled
from trainstat.cluster.sources import Sources
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.judge import judge
from trainstat.diagnosis.trail import is_evaluation
from trainstat.outputs.prometheus import render
from trainstat.runtime import clock as real


def series(run):
    snapshots = [rank.snapshot() for rank in run.ranks]
    own = (each for one in snapshots for each in one.series() if not each[0].buckets)
    return [*own, *run.history.series(snapshots)]


def slow(run):
    run.ranks[1].work["data"] = 0.2
    run.train(60)


def starved(run):
    for rank in run.ranks:
        rank.work["data"] = 0.2
    run.train(60)


def spiking(run):
    run.train(60, request(run.ranks[2], 20))
    run.train(60, request(run.ranks[2], 660))


def slow_stage(run):
    for rank, seconds in zip(run.ranks, (0.03, 0.1, 0.06), strict=True):
        rank.activity["pipelined"], rank.work["forward"] = True, seconds
    run.train(120)
    run.ranks[0].work["forward"] = 0.2
    run.train(60)


def hung(run):
    hang(run, 1)
    run.stall(44)


def timed_out(run):
    hang(run, 1)
    run.stall(20)
    run.ranks[0].ends("signal", "SIGABRT")
    run.stall(2)


def silent(run):
    run.ranks[2].is_silent = True
    run.train(44)


@pytest.mark.parametrize("story", [slow, starved, spiking, slow_stage, hung, timed_out, silent])
def test_the_metrics_hold_all_that_the_judge_needs(clock, story):
    (run := MadeUp(clock)).train(20)
    story(run)
    ranks = {rank: Sampled("", "job", rank, "node") for rank in "012"}
    for metric, labels, value in series(run):
        ranks[labels["rank"]].add(labels | {"__name__": metric.name}, value, 1.0)
    again = judge(Job("job", [rank.facts() for rank in ranks.values()], real.wall()))

    def brief(findings):
        return [replace(each, since=0, message="") for each in findings]

    assert brief(again) == brief(run.findings) != []


def test_a_finding_is_a_metric_of_its_ranks(clock):
    (run := MadeUp(clock)).train(20)
    assert Scrape(render(series(run), "")[0].decode()).select("finding") == []
    hung(run)
    [sample] = Scrape(render(series(run), "")[0].decode()).select("finding")
    assert sample.labels == {"run": "job", "rank": "1", "cause": "hang", "phase": "backward"}


@pytest.mark.parametrize("own", [{}, {"hang_seconds": 20}])
def test_a_threshold_is_the_servers_unless_the_rank_has_its_own(clock, monkeypatch, own):
    monkeypatch.setenv("TRAINSTAT_THRESHOLDS", "hang_seconds=100, straggler_share=0.5")
    run = MadeUp(clock)
    for rank in run.ranks:
        rank.snapshot = lambda made=rank.snapshot: replace(made(), thresholds=own)
    run.ranks[0].work["forward"] = 0.08
    run.train(60)
    hang(run, 1)
    seconds = own.get("hang_seconds", 100)
    run.stall(seconds - 2)
    assert run.ever == set()
    assert run.stall(2) == {("hang", "1", "backward")}
    assert run.findings[0].message.startswith(f"Rank 1 has made no progress for {seconds} s")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[("hang=60", "any of hang_seconds"), ("hang_seconds=1m", "'1m'")],
        *[("straggler_share=15", "from 1e-06 to 1"), ("hang_seconds=nan", "from 15")],
    ],
)
def test_a_bad_threshold_is_refused_at_the_start(monkeypatch, text, cause):
    monkeypatch.setenv("TRAINSTAT_THRESHOLDS", text)
    with pytest.raises(ValueError, match=f"TRAINSTAT_THRESHOLDS.*{cause}"):
        trainstat.start()


def test_evaluation_is_told_by_words():
    assert all(
        map(
            is_evaluation,
            ["val", "val_loss", "valLoader", "Validation", "eval2", "my-test", "predict"],
        )
    )
    assert not any(map(is_evaluation, ["retrieval", "value_loss", "latest", "interval", "train"]))


@pytest.mark.full
def test_a_rank_that_only_pushes_works_out_its_own_facts(jobs, tmp_path):
    with servers.victoria_metrics(tmp_path) as database:
        jobs.script(
            f"import time\ntrainstat.start(serve='off', otlp_endpoint={database.otlp_endpoint!r})\n"
            "for step in trainstat.track(range(9), samples=1): time.sleep(999 if step == 8 else 1)",
            TRAINSTAT_THRESHOLDS="hang_seconds=15",
            OTEL_METRIC_EXPORT_INTERVAL=2000,
        )
        (sources := Sources([], None, None)).add_prometheus(f"127.0.0.1:{database.port}", None)
        [finding] = wait_for(lambda: sources.status().findings, 180, 1)
    assert (finding.cause, finding.rank, finding.phase) == ("hang", "0", "other")
