"""The shipped rules on a simulated run of 10,240 ranks (or BENCH_RANKS), one of which hangs."""

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.harness import Row, resident_mib, show
from tests.deploy.programs import target
from tests.deploy.rules import GROUPS as ALL_GROUPS
from tests.support import servers, wait_for
from trainstat import catalog
from trainstat.model.facts import BLOCKED, OWN, Facts, Patience, Stall, Work
from trainstat.outputs import fact_series

GROUPS = ALL_GROUPS[:-1]  # those that alert
RANKS = int(os.environ.get("BENCH_RANKS", "10240"))
TARGETS, INTERVAL, CULPRIT = 64, 15, 7
HISTORY, CATCH_UP = 30 * 60, 16  # seconds of history, and the most intervals in one scrape
STEP = {"data": 0.015, "forward": 0.15, "backward": 0.25, "optimizer": 0.025, "other": 0.01}
STEP |= {"communication": 0.05}
PATIENCE = Patience(40, 40, 45)


def metrics(born: float, now: float, moved: float, stuck_in: str) -> Iterator[tuple[str, float]]:
    """What large-cluster.yml keeps of a GPU rank that took two steps a second until `moved`."""
    worked, moving = moved - born, moved == now
    yield from {
        "rank_heartbeat_timestamp_seconds{WHO}": now,
        "rank_start_timestamp_seconds{WHO}": born,
        'rank_info{WHO,host="HOST"}': 1,
        "rank_pid{WHO}": 4242,
        "rank_memory_bytes{WHO}": 2**33,
        "rank_memory_limit_bytes{WHO}": 2**40,
        'pool_hits_total{WHO,name="cuda:0"}': 5000 * worked,
        'pool_misses_total{WHO,name="cuda:0"}': 2 * worked,
        'pool_allocation_retries_total{WHO,name="cuda:0"}': 0,
        'pool_out_of_memory_errors_total{WHO,name="cuda:0"}': 0,
        'gc_freed_bytes_total{WHO,name="python"}': 0,
        'gc_pause_seconds_count{WHO,name="python"}': worked,
        'gc_pause_seconds_sum{WHO,name="python"}': 0.001 * worked,
        'training_active{WHO,name="train"}': 1,
        'training_global_step{WHO,name="train"}': 2 * worked,
        'training_last_step_timestamp_seconds{WHO,name="train"}': moved,
        'training_samples_per_second{WHO,name="train"}': 64 * moving,
        'training_batches_per_second{WHO,name="train"}': 2 * moving,
        'training_collective_sequence{WHO,name="default"}': 20 * worked,
        'training_nonfinite_total{WHO,name="train",key="loss"}': 0,
        'training_scalar{WHO,name="train",key="loss"}': 1,
    }.items()
    for state in ("running", "finished", "died"):
        yield f'rank_state{{WHO,state="{state}"}}', state == "running"
    for kind in catalog.ERROR_KINDS:
        yield f'exporter_errors_total{{WHO,kind="{kind}"}}', 0
    stall = Stall(moved, now, stuck_in, BLOCKED if stuck_in == "communication" else OWN)
    work = Work(now - 33, STEP, 0.45, 0.45, 0.075)
    facts = Facts("", "", now, stall, PATIENCE, loop="train", work=work)
    for metric, labels, value in fact_series.of_rank("", facts, now):
        own = "".join(f',{key}="{text}"' for key, text in labels.items() if text)
        yield f"{metric.name.removeprefix('trainstat_')}{{WHO{own}}}", value


class Run:
    """Serves its history as fast as Prometheus takes it, and then goes on in real time."""

    def __init__(self) -> None:
        self.began = int(time.time())
        self.born, self.hangs_at = self.began - HISTORY, float("inf")
        self.served = [self.born] * TARGETS
        self.template = cache(self._template)

    def _template(self, now: int, stuck_in: str) -> bytes:
        values = metrics(self.born, now, min(now, self.hangs_at), stuck_in)
        lines = [f"trainstat_{series} {float(value)} {now}000\n" for series, value in values]
        return "".join(lines).encode()

    def page(self, index: int) -> bytes:
        times = range(self.served[index] + INTERVAL, int(time.time()), INTERVAL)[:CATCH_UP]
        self.served[index] = max(times, default=self.served[index])
        return b"".join(
            self.template(now, "backward" if rank == CULPRIT else "communication")
            .replace(b"WHO", b'run="bench",rank="%d"' % rank)
            .replace(b"HOST", b"node%d" % (rank // 8))
            for now in times
            for rank in range(index, RANKS, TARGETS)
        )


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def rows(folder: Path) -> Iterator[Row]:
    run, passes, rules = Run(), defaultdict(dict), defaultdict(dict)

    def time_passes() -> None:
        for group in server.api("rules", exclude_alerts="true")["groups"]:
            passes[group["name"]][group["lastEvaluation"]] = group["evaluationTime"]
            for rule in group["rules"]:
                assert rule["health"] == "ok", json.dumps(rule)
                rules[rule["name"]][rule["lastEvaluation"]] = rule["evaluationTime"]

    def named() -> list[dict[str, str]]:
        time_passes()
        return [labels for labels, _ in server.query('ALERTS{alertstate="firing"}')]

    with ExitStack() as stack:
        ports = [stack.enter_context(target(lambda i=i: run.page(i))) for i in range(TARGETS)]
        (file := folder / "rules.yml").write_text(json.dumps({"groups": GROUPS}))
        options = {"interval": f"{INTERVAL}s", "rule_files": [str(file)]}
        server = stack.enter_context(servers.prometheus(folder, ports, **options))
        live = "trainstat:rank_live:count"
        wait_for(lambda: server.value(live) == RANKS, 1800, interval=5)
        time.sleep(45)  # until no pass remains that competed with the catching up
        began, used = time.time(), cpu_seconds(server.process.pid)
        for _ in range(18):
            time.sleep(5)
            assert not named()
        run.hangs_at = time.time()
        wait_for(named, 600, interval=5)
        delay = time.time() - run.hangs_at
        time.sleep(30)
        alerts = [(each["alertname"], each.get("rank"), each.get("phase")) for each in named()]
        busy = (cpu_seconds(server.process.pid) - used) / (time.time() - began)
        series = server.api("status/tsdb")["headStats"]["numSeries"]
        memory = resident_mib(server.process.pid)

    work = f"{RANKS:,} ranks in Prometheus, relabelled, with the rules"
    yield Row(work, f"{series:,} series", result=f"{memory:,.0f} MiB, {busy:.1%} of a core")
    medians = {name: statistics.median(times.values()) for name, times in passes.items()}
    intervals = {g["name"]: int(g["interval"][:-1]) for g in GROUPS}
    for name in intervals:
        budget = intervals[name] / 3
        worst = f"slowest {show(max(passes[name].values()))}"
        met = medians[name] < budget
        yield Row(f"A pass over `{name}`", show(medians[name]), "", worst, show(budget), met)
    share = sum(medians[name] / intervals[name] for name in intervals)
    total = show(sum(medians.values()))
    yield Row(
        "The alerting groups in turn", total, "", f"{share:.0%} of the time", "20%", share < 0.2
    )
    slowest = sorted((statistics.median(times.values()), name) for name, times in rules.items())
    seconds, name = slowest[-1]
    yield Row(f"The slowest rule, `{name}`", show(seconds))
    alone = alerts == [("TrainstatRankHung", str(CULPRIT), "backward")]
    result = f"{len(alerts)} alert(s)"
    yield Row("One of them hangs", f"named in {delay:.0f} s", "", result, "it alone", alone)
