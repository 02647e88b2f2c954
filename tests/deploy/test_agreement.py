"""Seeded histories go to the judge and, through promtool 2 and 3, to the rules."""

import random

import pytest

from tests.deploy.history import PUSHED, SCRAPED, History, during, steps
from tests.deploy.test_run_alerts import STEP, Rank, cut_off, play, stopped, stuck, waiting

BEGINS, JUDGED = 6, 10
ALERTS = {
    "crash": "TrainstatRankDied",
    "hang": "TrainstatRankHung",
    "straggler": "Trainstat(Compute|DataWait)Straggler",
    "pool_miss_spike": "TrainstatPoolMissSpike",
}


def healthy(rng, size):
    return [Rank() for _ in range(size)]


def hang(rng, size):
    ranks = [waiting(BEGINS) for _ in range(size)]
    phase, pending = rng.choice(["data", "forward", "backward", "other"]), rng.choice([None, 2])
    for index in rng.sample(range(size), 1 if pending else rng.randint(1, size - 1)):
        ranks[index] = stuck(phase, BEGINS, pending=pending)
    return ranks


def pause(rng, size):
    end = BEGINS + rng.uniform(0.1, 0.5)
    return [stuck("data", BEGINS, end), *(waiting(BEGINS, end) for _ in range(size - 1))]


def slow(rng, size):
    """From far below the threshold to far above it."""
    phase, extra = rng.choice(["data", "forward", "backward"]), [0.0] * size
    for index in rng.sample(range(size), rng.randint(1, size // 2)):
        extra[index] = rng.choice([0.01, 0.02, 0.2, 0.25])
    waits = (STEP["communication"] + max(extra) - own for own in extra)
    later = (
        STEP | {phase: STEP[phase] + x, "communication": w}
        for x, w in zip(extra, waits, strict=True)
    )
    return [Rank(step=steps(STEP, (BEGINS, step))) for step in later]


def crash(rng, size):
    ranks = [rng.choice([cut_off, stopped])(BEGINS + rng.uniform(0.1, 0.4)) for _ in range(size)]
    reason = rng.choice([("exception", "ValueError"), ("signal", "SIGKILL"), ("exit_status", "3")])
    ranks[rng.randrange(size)] = Rank(end=BEGINS, reason=reason)
    return ranks


def cancellation(rng, size):
    reason = rng.choice([("stopped", "SIGTERM"), ("signal", "SIGKILL")])
    return [Rank(end=BEGINS, reason=reason) for _ in range(size)]


@pytest.mark.parametrize("seed", range(4))
def test_the_judge_and_the_rules_name_the_same_ranks(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("EVERY_SETUP", "1")
    rng = random.Random(seed)
    history = History(tmp_path, [(SCRAPED, 15), (PUSHED, 60)], minutes=JUDGED)
    for story in (healthy, hang, hang, pause, slow, slow, slow, crash, crash, cancellation):
        run, ranks = f"{story.__name__}{rng.randrange(10**6)}", story(rng, rng.randint(2, 6))
        for rank in ranks:
            rank.drift = rng.choice([0, 300, -300])
        play(history, *ranks, run=run)
        for number in range(len(ranks) if story is healthy else 0):
            ratio = during(BEGINS, 99, [0.3, 0.012][number % 2], 0.01)
            history.pool(1000, ratio, run=run, rank=number, phase=25 * number)
    findings = history.findings(JUDGED)
    assert {finding.cause for finding in findings} >= {"crash", "hang", "pool_miss_spike"}
    found = [(f.cause, f.run, rank) for f in findings for rank in f.ranks]
    history.names(
        {alert: [x[1:] for x in found if x[0] == cause] for cause, alert in ALERTS.items()}
    )
