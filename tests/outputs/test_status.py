"""The status document, from made-up ranks in a real history."""

import json

import pytest

import trainstat
from tests.diagnosis.made_up import MadeUp
from tests.support import get
from tests.support.documents import crashed_run, hung_run
from trainstat import catalog
from trainstat.outputs.status import document


def test_live_findings_come_before_graver_ones_of_an_ended_run():
    made = document.of([crashed_run(), hung_run()], 0.0, {})
    assert [finding.cause for finding in made.findings] == ["hang", "crash"]


def test_a_silent_rank_has_its_totals_and_no_rates(clock):
    made_up = MadeUp(clock, 2)
    made_up.train(20)
    made_up.ranks[1].is_silent = True
    made_up.train(20)
    live, silent = made_up.history.status().runs[0].ranks
    assert None not in (live.phases, live.cpu_cores, live.loops[0].data_wait_share)
    assert (silent.state, silent.phases, silent.cpu_cores) == ("silent", None, None)
    assert silent.loops[0].data_wait_share is None
    assert silent.loops[0].steps > 0


@pytest.mark.parametrize("pools", [8, 12, 100])
def test_a_chart_counts_the_pools_that_it_leaves_out(clock, pools):
    (rank,) = (made_up := MadeUp(clock, 1)).ranks

    def request():
        hits, misses = catalog.POOL_HITS.name, catalog.POOL_MISSES.name
        rank.values = {f"{n:03}": {hits: n * clock.now, misses: clock.now} for n in range(pools)}

    made_up.train(10, request)
    chart = made_up.history.status().runs[0].charts[-1]
    assert [int(line.label) for line in chart.lines] == [*range(8)]
    assert chart.left_out == pools - 8


def test_a_freeze_has_its_node_reduction():
    port = trainstat.start(port=0).port
    unchanged = ("constants_folded", "training_ops_removed", "dead_nodes_removed", "memory_savings")
    nodes = {"nodes_before": 40, "nodes_after": 10}
    trainstat.record(trainstat.GraphFreezingStats(**nodes, **dict.fromkeys(unchanged, 0)))
    (rank,) = json.loads(get(f"http://127.0.0.1:{port}/status.json"))["runs"][0]["ranks"]
    assert rank["freezings"][0]["node_reduction"] == 0.75
