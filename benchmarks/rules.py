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
from tests.deploy.rules import GROUPS, RULES
from tests.support import servers, wait_for
from trainstat import catalog

RANKS = int(os.environ.get("BENCH_RANKS", "10240"))
TARGETS, INTERVAL, CULPRIT = 64, 15, 7
HISTORY, CATCH_UP = 30 * 60, 16  # seconds of history, and the most intervals in one scrape
SHARES = {"data": 0.03, "forward": 0.3, "backward": 0.5, "optimizer": 0.05, "other": 0.02}
SHARES |= {"communication": 0.1, "startup": 0, "checkpoint": 0, "evaluation": 0, "compile": 0}


def metrics(born: float, now: float, moved: float, stuck_in: str) -> Iterator[tuple[str, float]]:
    """What large-cluster.yml keeps of a GPU rank that took two steps a second until `moved`."""
    worked, moving = moved - born, moved == now
    yield from {
        "rank_heartbeat_timestamp_seconds{WHO}": now,
        "rank_start_timestamp_seconds{WHO}": born,
        "rank_last_progress_timestamp_seconds{WHO}": moved,
        "rank_pending_collectives{WHO}": stuck_in == "communication" and not moving,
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
        'training_last_step_timestamp_seconds{WHO,name="train"}': moved,
        'training_samples_per_second{WHO,name="train"}': 64 * moving,
        'training_batches_per_second{WHO,name="train"}': 2 * moving,
        'training_data_wait_seconds_total{WHO,name="train"}': SHARES["data"] * worked,
        'training_device_data_wait_seconds_total{WHO,name="train"}': SHARES["data"] * worked,
        "rank_device_last_progress_timestamp_seconds{WHO}": moved,
        'training_step_duration_seconds_count{WHO,name="train"}': 2 * worked,
        'training_step_duration_seconds_sum{WHO,name="train"}': worked,
        'training_forward_duration_seconds_count{WHO,name="train"}': 2 * worked,
        'training_forward_duration_seconds_sum{WHO,name="train"}': SHARES["forward"] * worked,
        'training_collective_sequence{WHO,name="default"}': 20 * worked,
        'training_nonfinite_total{WHO,name="train",key="loss"}': 0,
    }.items()
    for state in ("running", "finished", "died"):
        yield f'rank_state{{WHO,state="{state}"}}', state == "running"
    for kind in catalog.ERROR_KINDS:
        yield f'exporter_errors_total{{WHO,kind="{kind}"}}', 0
    for phase, share in SHARES.items():
        seconds = share * worked + (now - moved) * (phase == stuck_in)
        yield f'rank_phase_seconds_total{{WHO,phase="{phase}"}}', seconds
        yield f'rank_device_seconds_total{{WHO,phase="{phase}"}}', seconds
    for phase in ("forward", "backward", "optimizer"):
        yield f'rank_device_phase_seconds{{WHO,phase="{phase}"}}', SHARES[phase] / 2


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
        if now < self.began:  # the rules did not run then, and this is their costliest window
            lines.append(f'trainstat:pool_miss_ratio:rate2m{{WHO,name="cuda:0"}} 4e-4 {now}000\n')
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
        options = {"interval": f"{INTERVAL}s", "rule_files": [str(RULES)]}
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
    for group in GROUPS:
        name, budget = group["name"], int(group["interval"][:-1]) / 3
        worst = f"slowest {show(max(passes[name].values()))}"
        met = medians[name] < budget
        yield Row(f"A pass over `{name}`", show(medians[name]), "", worst, show(budget), met)
    share = sum(medians[group["name"]] / int(group["interval"][:-1]) for group in GROUPS)
    total = show(sum(medians.values()))
    yield Row(
        "All groups, one after another", total, "", f"{share:.0%} of the time", "33%", share < 1 / 3
    )
    seconds, name = max((statistics.median(times.values()), name) for name, times in rules.items())
    yield Row(f"The slowest rule, `{name}`", show(seconds))
    alone = alerts == [("TrainstatRankHung", str(CULPRIT), "backward")]
    result = f"{len(alerts)} alert(s)"
    yield Row("One of them hangs", f"named in {delay:.0f} s", "", result, "it alone", alone)
