"""Made-up histories, judged by `promtool test rules`. All times are in minutes.

A value is a number or a function of the time, such as `steps(2, (30, 40))`: 2, then 40 from 30 on.
"""

import json
import os
import re
import subprocess
from collections import defaultdict

from tests.deploy.process import Process, at
from tests.deploy.rules import ALERTS, rules_behind
from tests.support import ROOT, tool
from trainstat.diagnosis.job import Job
from trainstat.diagnosis.judge import judge

PROMTOOL_3 = str(ROOT / ".tools/sid/usr/bin/promtool")
TICK = 5  # seconds; scrapes and evaluations come on ticks, not always the same ones
# How a run's series reach Prometheus, and every how many seconds.
SCRAPED, PUSHED, BOTH = ("scraped",), ("pushed",), ("scraped", "pushed")
SETUPS = [(SCRAPED, 15), (PUSHED, 15), (PUSHED, 60), (SCRAPED, 60), (BOTH, 30)]
_THRIFTY = {"GOGC": "400", "GOMAXPROCS": "1"}  # promtool then needs much less CPU
_WHICH = "count by (alertname, run, rank) "  # so that a failure tells what fired


def steps(first, *changes):
    return lambda t: next((at(v, t) for start, v in reversed(changes) if t >= start), at(first, t))


def during(start, end, value, otherwise):
    return steps(otherwise, (start, value), (end, otherwise))


class History:
    """What Prometheus stored about run "r" in `minutes`.

    Everything is played once for each set-up, as a run of its own. Prometheus 3 and 2 take the
    set-ups in turn; under EVERY_SETUP=1, which takes twice as long, each judges all of them.
    """

    def __init__(self, folder, setups=SETUPS, minutes=60, evaluation=15, works_out_facts=True):
        self.folder, self.setups, self.minutes = folder, setups, minutes
        self.evaluation, self.series = evaluation, defaultdict(dict)
        self._processes, self._has_facts = defaultdict(Process), not works_out_facts

    def _times(self):
        return [tick * TICK / 60 for tick in range(self.minutes * 60 // TICK + 1)]

    def gauge(self, metric, value, *, gaps=(), phase=0, only=None, run="r", more=(), **labels):
        """Add a series, sampled `phase` seconds into each interval but not in (start, end) gaps.

        A value of None is absent. So is a label of None. `only` limits the series to one route.
        `more` holds labels that are named like one of these arguments.
        """
        if run and labels.get("rank", 0) is not None and not self._has_facts:
            who = {k: v for k, v in labels.items() if k in ("rank", "instance", "job")}
            process = self._processes[run, str(labels.get("rank", 0)), labels.get("instance"), only]
            own = {k: v for k, v in (labels | dict(more)).items() if k not in who and v is not None}
            process.add(metric, own, value, gaps=gaps, phase=phase, only=only, run=run, **who)
        times, labels = self._times(), {"rank": 0, "job": "trainstat", **labels, **dict(more)}
        texts = {}
        for routes, every in self.setups:
            series = self.series[routes, every]
            for route in {only} & set(routes) if only else routes:
                # Scraped series go stale when they end; pushed ones stay for five minutes.
                absent, values = "_" if route == "pushed" else "stale", []
                first, stride = phase % every // TICK, every // TICK
                for tick in range(first, len(times), stride):
                    if tick not in texts:
                        t = times[tick]
                        now = None if any(a <= t < b for a, b in gaps) else at(value, t)
                        texts[tick] = now is not None and f"{now:.10g}"
                    values.append(texts[tick] or absent)
                name = run and f"{run}.{_name(routes, every)}"
                own = {"run": name, "setup": None if run else _name(routes, every), **labels}
                if route == "pushed":
                    own["instance"] = f"{name}/{labels['rank']}"
                else:
                    own.setdefault("instance", "node:23640")
                    up = f'up{{job="trainstat",instance="{own["instance"]}"}}'
                    series[up] = f"1x{len(times)}"
                pairs = [f'{key}="{text}"' for key, text in own.items() if text is not None]
                series[f"trainstat_{metric}{{{','.join(pairs)}}}"] = (
                    "_ " * first + f" _x{stride - 1} ".join(values)
                )

    def counter(self, metric, rate, *, restart=None, whole=True, **options):
        """Add a counter that rises by `rate` a second, and starts again from 0 at `restart`."""
        totals, total = {}, 0
        for t in self._times():
            total = 0 if t == restart else total
            totals[t] = int(total) if whole else total
            total += at(rate, t) * TICK
        self.gauge(metric, totals.get, **options)

    def pool(self, requests, miss_ratio, name="host", **options):
        def misses(t):
            return at(requests, t) * at(miss_ratio, t)

        def hits(t):
            return at(requests, t) - misses(t)

        self.counter("pool_hits_total", hits, name=name, **options)
        self.counter("pool_misses_total", misses, name=name, **options)

    def rank(self, state="running", heartbeat=lambda t: t * 60, **options):
        for each in ("running", "finished", "died"):
            value = lambda t, each=each: int(at(state, t) == each)  # noqa: E731
            self.gauge("rank_state", value, state=each, **options)
        self.gauge("rank_heartbeat_timestamp_seconds", heartbeat, **options)

    def loop(self, speed, active=1, name="train", samples=32, **options):
        """Add a loop that makes `speed` steps a second."""
        last_steps, last = {}, None
        for t in self._times():
            last_steps[t] = last = t * 60 if at(speed, t) else last
        options["name"] = name
        self.gauge("training_active", active, **options)
        self.gauge("training_last_step_timestamp_seconds", last_steps.get, **options)
        self.gauge("training_batches_per_second", speed, **options)
        if samples:
            self.gauge("training_samples_per_second", lambda t: at(speed, t) * samples, **options)

    def fires(self, alert, *spans, count=1, series=None, alone=False, **labels):
        """Assert that `count` alerts fire, all with these labels, in these spans and in no other.

        A span is (earliest start, latest start, earliest end, latest end), or only the first two
        if the alert is still firing when the history ends. A time may be a function of the
        scrape interval. `series` is the number of different alerts, if the spans do not share them.
        With `alone`, no other alert fires at all.
        """
        # Annotations are only right if the alert has the labels that they mention.
        mentioned = re.findall(r"{{ \$labels\.(\w+)", ALERTS[alert]["annotations"]["summary"])
        run = labels.pop("run", ".*")

        def checks_of(routes, interval):
            setup = _name(routes, interval)
            every = f'alertname="{alert}",run=~"{f".*[.]{setup}" if run else ""}"'
            every += "" if run else f',setup="{setup}"'
            wanted = every + "".join(f',{key}="{value}"' for key, value in labels.items())
            wanted += "".join(f',{key}!=""' for key in mentioned)
            wanted += f',run=~"{run}[.].*"' if run else ""
            checks = [self._check("count", every, 0, self.minutes, series or count)]
            quiet_from = 0
            for span in spans:
                times = [at(time, interval / 60) for time in span]
                earliest, start, end, latest = (*times, self.minutes, None)[:4]
                evaluations = round((end - start) * 60 / self.evaluation) + 1
                checks.append(self._check("sum", every, quiet_from, earliest, 0))
                checks.append(self._check("sum", wanted, start, end, evaluations * count))
                quiet_from = latest
            if quiet_from is not None:
                checks.append(self._check("sum", every, quiet_from, self.minutes, 0))
            if alone:
                checks.append(self._check(_WHICH, f'alertname!="{alert}"', 0, self.minutes, 0))
            return checks

        self._judge(checks_of, ALERTS if alone else [alert])

    def quiet(self, *alerts):
        """Assert that these alerts, or by default any alert, never fire."""
        assert set(alerts) <= set(ALERTS), "no such alert"
        names = f'alertname=~"{"|".join(alerts or ALERTS)}"'
        check = self._check(_WHICH, names, 0, self.minutes, 0)
        self._judge(lambda *_: [check], alerts or ALERTS)

    def records(self, values):
        """Assert that in the end each of these recorded series adds up to its value."""

        def checks_of(*setup):
            return [
                {
                    "expr": f'sum({name}{{run="r.{_name(*setup)}"}})',
                    "eval_time": f"{self.minutes}m",
                    "exp_samples": [{"labels": "{}", "value": value}],
                }
                for name, value in values.items()
            ]

        self._judge(checks_of, values)

    def ever_records(self, names):
        """Assert that each of these recorded series has had a value."""
        expected = {"eval_time": f"{self.minutes}m", "exp_samples": [{"labels": "{}", "value": 1}]}
        checks = [{"expr": f"group(count_over_time({name}[1h]))", **expected} for name in names]
        self._judge(lambda *_: checks, names)

    def names(self, named):
        """Assert that all in all, the alerts of each pattern name just these runs and ranks."""

        def checks_of(*setup):
            firing = f'alertstate="firing",run=~".*[.]{_name(*setup)}"'
            return [
                {
                    "expr": "group by (run, rank) "
                    f'(count_over_time(ALERTS{{alertname=~"{pattern}",{firing}}}[{self.minutes}m]))',
                    "eval_time": f"{self.minutes}m",
                    "exp_samples": [
                        {"labels": f'{{run="{run}.{_name(*setup)}",rank="{rank}"}}', "value": 1}
                        for run, rank in ranks
                    ],
                }
                for pattern, ranks in named.items()
            ]

        self._judge(checks_of, ALERTS)

    def findings(self, t):
        """The judge's, from the same facts."""
        self._add_facts()
        runs = defaultdict(list)
        for (run, *_), process in self._processes.items():
            if facts := process.facts.get(t):
                runs[run].append(facts)
        return [each for run, ranks in runs.items() for each in judge(Job(run, ranks, 60 * t))]

    def _add_facts(self):
        """Add what each rank's server works out from the series so far."""
        if not self._has_facts:
            self._has_facts = True
            for (run, rank, *_), process in self._processes.items():
                for (metric, labels), values in process.play(run, rank, self._times()).items():
                    self.gauge(metric, values.get, more=labels, **process.options)

    def _check(self, total, labels, start, end, value):
        # The extra second takes in `start` on Prometheus 3, whose ranges are open on the left.
        window = round((end - start) * 60) + 1
        return {
            "expr": f'{total}(count_over_time(ALERTS{{alertstate="firing",{labels}}}[{window}s]))',
            "eval_time": f"{round(end * 60)}s",
            "exp_samples": [{"labels": "{}", "value": value}] if value else [],
        }

    def _judge(self, checks_of, alerts):
        self._add_facts()
        rules, file = self.folder / "rules.yml", self.folder / "test.yml"
        rules.write_text(json.dumps({"groups": [{"name": "all", "rules": rules_behind(*alerts)}]}))
        suite = {"rule_files": [str(rules)], "evaluation_interval": f"{self.evaluation}s"}
        for program, share in (("promtool", self.setups[1::2]), (PROMTOOL_3, self.setups[::2])):
            setups = self.setups if os.environ.get("EVERY_SETUP") else share
            series = {name: text for setup in setups for name, text in self.series[setup].items()}
            test = {
                "interval": f"{TICK}s",
                "input_series": [{"series": name, "values": text} for name, text in series.items()],
                "promql_expr_test": [check for setup in setups for check in checks_of(*setup)],
            }
            file.write_text(json.dumps(suite | {"tests": [test]}))
            command = [tool(program), "test", "rules", file]
            result = subprocess.run(command, capture_output=True, text=True, env=_THRIFTY)
            assert result.returncode == 0, f"{program}: {result.stdout}{result.stderr}"


def _name(routes, every):
    return f"{'-'.join(routes)}-{every}"
