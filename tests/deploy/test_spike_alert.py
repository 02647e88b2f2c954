"""Each history is played on several ranks at once, unlike in load, phase and noise."""

import math
import random

import pytest

from tests.deploy.history import BOTH, PUSHED, SCRAPED, History, at, during, steps

ALERT = "TrainstatPoolMissSpike"
# Requests a second, the usual miss ratio, and the ratio in a spike.
POOLS = [
    (100, 0.02, 0.4),
    (200, 0.1, 0.6),
    (20_000, 0, 0.002),
]
RANKS = [(*pool, phase) for pool, phase in zip(POOLS, (0, 20, 55), strict=True)]


@pytest.fixture
def history(tmp_path):
    setups = [(SCRAPED, 15), (PUSHED, 15), (PUSHED, 30), (SCRAPED, 30), (SCRAPED, 60), (PUSHED, 60)]
    return History(tmp_path, setups, evaluation=15)


def noisy(value, spread, seed, hold=0.25):
    """`value`, times a factor within 1 ± `spread` that is drawn anew every `hold` minutes."""

    def draw(t):
        return random.Random(f"{seed} {t // hold}").uniform(1 - spread, 1 + spread)

    return lambda t: min(1, at(value, t) * draw(t))


def play(history, ratio, load=1, spread=0.2, hold=0.25, **options):
    """Give every rank the miss ratio `ratio(usual, high)`, at `load` times its usual requests."""
    for rank, (requests, usual, high, phase) in enumerate(RANKS):
        bare = {"job": None} if rank % 4 == 0 else {}
        history.pool(
            lambda t, requests=requests: requests * at(load, t),
            noisy(ratio(usual, high), spread, rank, hold),
            **{"rank": rank, "phase": phase, **bare, **options},
        )


def spike(start, end):
    return lambda usual, high: during(start, end, high, usual)


def steady(usual, high):
    return usual


def cold(start, then, minutes=5):
    """From `start`, a pool that misses everything at first and settles in `minutes`."""

    def ratio(usual, high):
        def warming(t):
            return usual + math.exp(-3 * (t - start) / minutes)

        return during(start, start + minutes, warming, then(usual, high))

    return ratio


def soon_after(start):
    """90 s or four scrapes later, whichever is longer."""
    return lambda interval: start + max(1.5, 4 * interval)


def fires(history, *spikes):
    """Every rank fires soon after each spike's start, and stops within 5 minutes of its end."""
    spans = [(start, soon_after(start), end, end + 5) for start, end in spikes]
    history.fires(ALERT, *spans, count=len(RANKS), run="r", name="host")


def test_fires_soon_lasts_and_resolves(history):
    play(history, spike(35, 50))
    fires(history, (35, 50))


def test_names_the_one_rank_and_pool(history):
    history.setups.append((BOTH, 15))
    history.rank(rank=1)
    history.pool(1000, 0.02, rank=0)
    history.pool(1000, 0.02, rank=1)
    history.pool(1000, during(30, 40, 0.4, 0.02), rank=1, name="pinned")
    history.fires(ALERT, (30, soon_after(30), 40, 45), rank=1, name="pinned", severity="warning")


@pytest.mark.parametrize("load", [0.5, 0.1])
def test_fires_when_throughput_falls_too(history, load):
    play(history, spike(35, 45), load=during(35, 45, load, 1))
    fires(history, (35, 45))


def test_fires_five_minutes_into_a_run(history):
    play(history, cold(0, spike(5, 14), minutes=1))
    fires(history, (5, 14))


@pytest.mark.parametrize("down", [0, 2, 12])
def test_fires_six_minutes_after_a_restart(history, down):
    play(history, cold(35, spike(41, 50), minutes=1), restart=35, gaps=[(35 - down, 35)])
    fires(history, (41, 50))


def test_fires_twelve_minutes_into_a_run(history):
    play(history, cold(0, spike(12, 18)))
    fires(history, (12, 18))


def test_fires_twelve_minutes_after_a_slow_restart_but_not_for_the_restart(history):
    play(history, cold(35, spike(47, 53)), restart=35, gaps=[(33, 35)])
    fires(history, (47, 53))


@pytest.mark.parametrize(("first", "second"), [((12, 17), (32, 38)), ((15, 27), (47, 53))])
def test_fires_again_twenty_minutes_later(history, first, second):
    play(history, cold(0, lambda usual, high: during(*first, high, during(*second, high, usual))))
    fires(history, first, second)


def test_fires_soon_after_a_long_pause(history):
    play(history, spike(48, 54), load=during(15, 45, 0, 1))
    fires(history, (48, 54))


def test_keeps_firing_through_missed_scrapes(history):
    play(history, spike(35, 45), gaps=[(25, 26), (35.5, 35.75), (39, 40)])
    history.fires(ALERT, (35, soon_after(36), 45, 50), count=len(RANKS))


def test_resolves_when_the_run_ends_in_a_spike(history):
    play(history, spike(35, 60), gaps=[(45, 61)])
    fires(history, (35, 45))


def test_fires_later_for_a_pool_reported_once_a_minute(history):
    play(history, spike(35, 45), load=lambda t: 12 if t % 1 == 0 else 0)
    history.fires(ALERT, (35, soon_after(36), 45, 50), count=len(RANKS))


QUIET = {
    "cold start": {"ratio": cold(0, steady)},
    "slow cold start": {"ratio": cold(0, steady, minutes=9)},
    "slow cold restart": {"ratio": cold(35, steady, minutes=9), "restart": 35},
    "cold restart after a gap": {"ratio": cold(35, steady), "restart": 35, "gaps": [(27, 35)]},
    "idle, then cold": {"ratio": cold(20, steady), "load": steps(0, (20, 1))},
    "steady high ratio": {"ratio": lambda usual, high: high},
    "throughput rising": {"ratio": steady, "load": steps(1, (30, 10), (45, 50))},
    "short pause": {"ratio": steady, "load": during(30, 32, 0, 1)},
    "half-hour pause": {"ratio": steady, "load": during(15, 45, 0, 1)},
    "blip": {"ratio": lambda usual, high: during(30, 30.25, 1, usual)},
    "half-minute blip": {"ratio": spike(30, 30.5)},
    "blip before a pause": {"ratio": spike(30, 30.25), "load": during(30.25, 35, 0, 1)},
    "blip after a pause": {"ratio": spike(35, 35.5), "load": during(30, 35, 0, 1)},
    "noise": {"ratio": steady, "spread": 1},
    "slow noise": {"ratio": steady, "spread": 0.5, "hold": 2},
    "missed scrapes": {"ratio": steady, "gaps": [(20, 20.25), (25, 26), (30, 33), (40, 47)]},
}


@pytest.mark.parametrize("case", QUIET)
def test_stays_quiet(history, case):
    play(history, **QUIET[case])
    history.quiet(ALERT)


def test_stays_quiet_for_a_trickle(history):
    for rank, trickle in enumerate([0.05, 0.5, 4]):
        history.pool(trickle, during(30, 45, 1, 0.02), rank=rank)
        history.pool(steps(1000, (30, trickle)), steps(0.02, (30, 1)), rank=rank, name="was busy")
    history.quiet(ALERT)


def test_stays_quiet_for_a_few_misses_where_there_were_none(history):
    history.pool(20_000, steps(0, (30, 0.0002)), name="cuda:0")
    history.pool(50, steps(0, (30, 0.01)))
    history.quiet(ALERT)
