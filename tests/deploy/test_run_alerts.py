"""Whole runs whose ranks state every fact: ordinary events, hangs, endings and stragglers.

Times are in minutes. Ranks are sampled at different moments of the interval, as nodes are.
"""

from dataclasses import dataclass, field

import pytest

from tests.deploy.history import BOTH, SCRAPED, TICK, History, at, during, steps
from tests.deploy.rules import ALERTS

CRITICAL = [name for name, alert in ALERTS.items() if alert["labels"]["severity"] == "critical"]
NEVER = 99
STEP = {"data": 0.01, "forward": 0.1, "backward": 0.2, "communication": 0.01}
GIB = 2**30


@pytest.fixture
def history(tmp_path):
    return History(tmp_path, minutes=27)


@dataclass
class Rank:
    step: object = field(default_factory=lambda: STEP)  # seconds in each phase
    stuck: object = None  # the phase that it stands in
    pending: object = None  # by default, 1 while it stands in communication
    active: object = 1
    start: float = 0
    end: float = NEVER  # when it ends, or vanishes if it gives no reason
    reason: tuple = ()  # with the detail
    by_peer: int = 0
    drift: float = 0  # of its clock, in seconds
    gaps: tuple = ()
    loop: str = "train"


def play(history, *ranks, run="r", lockstep=True, **labels):
    for number, rank in enumerate(ranks):
        # An ended rank lingers for a minute, and for one more scrape.
        gone = rank.end + (1.1 if rank.reason else 0)
        gaps = [(0, rank.start), (gone, NEVER), *rank.gaps]
        own = {"run": run, "rank": number, "phase": 25 * number, "gaps": gaps, **labels}
        report(history, rank, own, lockstep)


def report(history, rank, own, lockstep):
    def clock(t):
        return 1000 + 60 * min(t, rank.end) + rank.drift

    def pace(t):
        stepping = rank.start <= t < rank.end and not at(rank.stuck, t)
        return 1 / sum(at(rank.step, t).values()) if stepping else 0

    def share(phase):
        return lambda t: (
            at(rank.stuck, t) == phase
            if at(rank.stuck, t)
            else pace(t) * at(rank.step, t).get(phase, 0)
        )

    times = [tick * TICK / 60 for tick in range(history.minutes * 60 // TICK + 1)]
    moved, last = {}, clock(rank.start)
    for t in times:
        moved[t] = last = clock(t) if pace(t) else last
    ended = "finished" if rank.reason[:1] == ("completed",) else "died"
    history.rank(steps("running", (rank.end, ended)), clock, **own)
    history.gauge("rank_start_timestamp_seconds", clock(rank.start), **own)
    history.gauge("rank_last_progress_timestamp_seconds", moved.get, **own)
    waits = rank.pending or (lambda t: int(at(rank.stuck, t) == "communication"))
    history.gauge("rank_pending_collectives", waits, **own)
    history.counter("training_collective_sequence", pace if lockstep else 0, name="default", **own)
    for phase in {*STEP, *at(rank.step, 0), *(at(rank.stuck, t) for t in times)} - {None}:
        metric = "rank_phase_seconds_total"
        history.counter(metric, share(phase), whole=False, more={"phase": phase}, **own)

    loop = {"name": rank.loop, **own}
    history.gauge("training_active", steps(rank.active, (rank.end, 0)), **loop)
    history.gauge("training_last_step_timestamp_seconds", moved.get, **loop)
    history.counter("training_step_duration_seconds_count", pace, **loop)
    history.counter("training_step_duration_seconds_sum", lambda t: pace(t) > 0, **loop)
    history.counter("training_data_wait_seconds_total", share("data"), whole=False, **loop)

    if rank.reason:
        reason, detail = (*rank.reason, None)[:2]
        since = lambda value: steps(None, (rank.end, value))  # noqa: E731
        history.gauge("rank_exit_info", since(1), reason=reason, detail=detail, **own)
        history.gauge("rank_exit_timestamp_seconds", since(clock(rank.end)), **own)
        history.gauge("rank_exit_caused_by_peer", since(rank.by_peer), **own)


def stuck(phase, start=10, end=NEVER, **options):
    return Rank(stuck=during(start, end, phase, None), **options)


def waiting(start=10, end=NEVER, **options):
    return stuck("communication", start, end, **options)


def stopped(end=10, **options):
    return Rank(end=end, reason=("stopped", "SIGTERM"), **options)


def killed(end=10, **options):
    return Rank(end=end, reason=("signal", "SIGKILL"), **options)


def cut_off(end=10, **options):
    return Rank(end=end, reason=("exception", "RuntimeError"), by_peer=1, **options)


def unknown():
    return Rank(end=10, reason=("unknown",))


def slower(phase, seconds, since=10):
    """The steps of a straggler, and those of the peers that wait for it."""
    return [
        steps(STEP, (since, STEP | {each: STEP[each] + seconds}))
        for each in (phase, "communication")
    ]


def hang_paged(interval):
    """Of a hang at minute 10."""
    return 11.0 + interval


def warned(since):
    return since + 0.4, lambda interval: since + 1 + interval


class TestOrdinaryEvents:
    def test_a_run_that_is_stopped_or_finishes_raises_nothing(self, history):
        play(history, stopped(), stopped(drift=-20), cut_off(), run="scancel")
        play(history, stopped(), killed(10.5), run="grace period")
        play(history, stopped(), unknown(), run="old kernel")
        play(history, Rank(end=10, reason=("exit_status", "143")), stopped(), run="handler")
        play(history, *[Rank(end=10, reason=("completed",))] * 2, run="finished")
        history.quiet()

    def test_a_run_that_goes_without_a_word_is_a_warning(self, history):
        play(history, Rank(end=10), Rank(end=10.5), run="endpoint went too")
        play(history, killed(), killed(), run="all killed")
        play(history, *[Rank(end=10, reason=("signal", "SIGUSR1"))] * 2, run="all warned")
        play(history, unknown(), run="alone")
        history.fires("TrainstatRunVanished", (11, 15.5, 19, 23), count=4, alone=True)

    def test_a_requeue_a_new_pod_and_a_restart_of_prometheus_page_nobody(self, history):
        play(history, *[Rank(end=10)] * 3, run="requeue", only="scraped")
        smaller = Rank(start=11), Rank(start=15)
        play(history, *smaller, run="requeue", only="scraped", instance="other")
        play(history, Rank(end=10), run="pod", only="scraped")
        play(history, Rank(start=20), run="pod", only="scraped", instance="other")
        play(history, *[Rank(end=12, reason=("completed",), gaps=[(10, 15)])] * 2, run="ended")
        play(history, *[Rank(gaps=[(10, 15)])] * 2, run="went on")
        history.quiet(*CRITICAL)

    def test_long_work_outside_the_steps_raises_nothing(self, history):
        play(history, stuck("checkpoint", 10, 25), waiting(10, 25), run="checkpoint")
        play(history, stuck("compile", 0, 15), stuck("compile", 0, 17), run="compile")
        play(history, stuck("forward", 0, 15), waiting(0, 15), run="first step")
        between = {"start": 10, "end": 25, "active": during(10, 25, 0, 1)}
        play(history, stuck("other", **between), waiting(**between), run="between epochs")
        history.quiet()

    def test_an_idle_notebook_is_a_warning(self, history):
        play(history, stuck("other"))
        history.fires("TrainstatLoopIdle", (19, 22), alone=True, severity="warning")

    def test_a_process_that_waits_for_a_child_that_trains_raises_nothing(self, history):
        play(history, stuck("other"))
        play(history, stuck("other"), waiting(), run="awaited")
        for run in ("r", "awaited"):
            history.gauge("rank_child_ranks", steps(None, (10, 1)), run=run)
        history.quiet()

    def test_a_healthy_pipeline_and_slow_steps_raise_nothing(self, history):
        heavy, light = slower("forward", 0.3, since=0)
        stages = Rank(step=light, pending=1), Rank(step=heavy), Rank(step=light, pending=1)
        play(history, *stages, run="pipeline", lockstep=False)
        for rank in range(3):
            history.gauge("pipelined", 1, run="pipeline", rank=rank)
        slow = {"forward": 150}
        play(history, stuck("forward", 10, 13, step=slow), waiting(10, 13, step=slow), run="slow")
        history.quiet()


class TestNoUpdates:
    alert, updating = "TrainstatNoUpdates", STEP | {"optimizer": 0.02}

    def test_fires_for_a_loop_that_skips_every_batch(self, history):
        play(history, Rank(step=during(5, 20, {"data": 0.01, "forward": 0.3}, self.updating)))
        history.fires(self.alert, (13.5, 16, 19.5, 22.5), rank=0)

    def test_ignores_evaluation_accumulation_compiled_steps_and_inference(self, history):
        play(history, stuck("evaluation", 5, step=self.updating), run="evaluation")
        play(history, Rank(step=steps(self.updating, (5, STEP))), run="accumulation")
        play(history, Rank(step=steps(self.updating, (5, {"data": 0.3}))), run="compiled")
        play(history, Rank(step={"forward": 0.3}), run="inference")
        history.quiet(self.alert)


class TestHangs:
    alert = "TrainstatRankHung"

    @pytest.mark.parametrize("phase", ["data", "other"])
    def test_inside_a_step_the_rank_is_named_within_ninety_seconds_of_scrapes_every_15(
        self, history, phase
    ):
        history.minutes = 21
        play(history, waiting(10, 18), stuck(phase, 10, 18, drift=-500), waiting(10, 18))
        history.fires(self.alert, (10.5, hang_paged, 17.5, 20.5), alone=True, rank=1, phase=phase)

    def test_on_a_gpu_and_in_another_group_pending_collectives_tell_who_waits(self, history):
        blocked = stuck("other", pending=steps(0, (10, 2)))
        play(history, blocked, stuck("forward"), lockstep=False)
        history.fires(self.alert, (10.5, hang_paged), rank=1, phase="forward")

    def test_elsewhere_the_rank_is_named_after_twenty_minutes(self, history):
        history.minutes = 36
        play(history, waiting(), stuck("checkpoint"), run="checkpoint")
        play(history, waiting(start=10), stuck("other", active=steps(1, (10, 0))), run="epochs")
        late = {"start": 10, "active": None}
        ranks = Rank(stuck="communication", **late), Rank(stuck="startup", **late)
        play(history, *ranks, run="start-up")
        history.fires(self.alert, (29.5, 31.5), count=3, rank=1)

    def test_a_stall_without_a_culprit_names_none(self, history):
        play(history, waiting(), waiting(), run="network")
        play(history, stuck("data"), stuck("data"), run="storage")
        history.fires("TrainstatTrainingStalled", (19, 22), count=4, alone=True)

    def test_the_time_out_that_ends_a_hang_blames_nobody_else(self, history):
        timed_out = Rank(stuck=waiting().stuck, end=20, reason=("signal", "SIGABRT"))
        play(history, timed_out, stopped(20.1, stuck=stuck("forward").stuck))
        history.quiet("TrainstatRankDied")

    def test_a_short_time_out_names_the_rank_that_was_awaited_and_no_earlier_pause(self, history):
        timed_out = Rank(stuck=waiting().stuck, end=10.5, reason=("signal", "SIGABRT"))
        saves = steps(None, (8, "checkpoint"), (8.4, None), (10, "communication"))
        play(
            history, timed_out, stopped(10.6, stuck=stuck("data").stuck), stopped(10.6, stuck=saves)
        )
        history.names({self.alert: [("r", 1)], "TrainstatRankDied": []})

    def test_an_end_during_a_checkpoint_is_no_hang(self, history):
        saving, peer = stuck("checkpoint").stuck, cut_off(10.5, stuck=waiting().stuck)
        play(history, stopped(10.5, stuck=saving), peer, run="cancelled")
        play(
            history, Rank(stuck=saving, end=10.5, reason=("exception", "OSError")), peer, run="full"
        )
        history.names({self.alert: [], "TrainstatRankDied": [("full", 0)]})


class TestFailures:
    alert, span = "TrainstatRankDied", (10.5, 12.5, 20, 23)

    @pytest.mark.parametrize(
        "reason",
        [("exception", "ValueError"), ("signal", "SIGKILL"), ("out_of_memory", "SIGKILL")],
        ids="-".join,
    )
    def test_only_the_cause_is_named_though_clocks_put_others_first(self, history, reason):
        play(history, cut_off(drift=-30), Rank(end=10, reason=reason), stopped(drift=-5))
        history.fires(self.alert, self.span, alone=True, rank=1, reason=reason[0], detail=reason[1])

    def test_a_later_failure_is_not_named_even_when_the_first_is_old(self, history):
        history.minutes = 36
        watchdog = Rank(stuck=waiting().stuck, end=21, reason=("signal", "SIGABRT"))
        play(history, watchdog, Rank(end=10, reason=("exit_status", "1")), killed(10.5))
        history.fires(self.alert, self.span, rank=1)

    def test_a_failure_after_a_restart_is_named_too(self, history):
        history.minutes = 36
        history.setups = [(SCRAPED, 15), (SCRAPED, 60)]
        play(history, Rank(end=5, reason=("signal", "SIGSEGV")), cut_off(5))
        again = cut_off(22, start=7), Rank(start=7, end=22, reason=("exception", "KeyError"))
        play(history, *again, instance="other")
        history.fires(self.alert, (5.5, 7.5, 15, 18), (22.5, 24.5, 32, 35), count=1, series=2)

    def test_a_rank_that_vanishes_while_others_wait_is_named(self, history):
        play(history, waiting(), Rank(end=10))
        history.fires("TrainstatRankSilent", (11.5, 13.5), rank=1)

    def test_a_frozen_rank_is_named_though_it_is_alone(self, history):
        history.setups = [(SCRAPED, 15), (BOTH, 30), (SCRAPED, 60)]
        history.rank(heartbeat=lambda t: 60 * min(t, 10), only="scraped")
        history.rank(gaps=[(10.1, NEVER)], only="pushed")
        history.fires("TrainstatRankSilent", (12, 13.5), alone=True)

    def test_pushes_stand_in_for_scrapes_that_fail(self, history):
        history.setups = [(BOTH, 15), (BOTH, 60)]
        play(history, Rank(), Rank(gaps=[(10, NEVER)]), only="scraped")
        play(history, Rank(), Rank(), only="pushed")
        history.quiet()


class TestSlowness:
    alert = "TrainstatComputeStraggler"

    @pytest.mark.parametrize(("phase", "since"), [("forward", 10), ("backward", 0)])
    def test_a_straggler_is_named_with_its_phase_within_two_minutes(self, history, phase, since):
        slow, peer = slower(phase, 0.2, since)
        play(history, Rank(step=peer), Rank(step=slow), Rank(step=peer))
        history.fires(self.alert, warned(since), alone=True, rank=1, phase=phase)

    def test_a_rank_that_becomes_slow_is_named_whatever_groups_the_run_uses(self, history):
        slow, peer = slower("forward", 0.3, since=20)
        play(history, Rank(step=peer), Rank(step=slow), lockstep=False)
        history.fires(self.alert, warned(20), rank=1, phase="forward")

    def test_on_a_gpu_of_release_0_2_the_device_decides_and_not_the_thread(self, history):
        play(history, *(Rank(step=step) for step in slower("forward", 0.2)))
        for rank, seconds in enumerate([0.2, steps(0.2, (10, 0.4))]):
            metric = "rank_device_phase_seconds"
            waits = steps(0.01, (10, 0.01 if rank else 0.21))
            history.gauge(metric, seconds, rank=rank, more={"phase": "backward"})
            history.gauge(metric, waits, rank=rank, more={"phase": "communication"})
        history.fires(self.alert, warned(10), rank=1, phase="backward")

    def test_a_slow_loader_is_named_within_two_minutes(self, history):
        slow, peer = slower("data", 0.3)
        play(history, Rank(step=peer), Rank(step=slow))
        history.fires("TrainstatDataWaitStraggler", warned(10), alone=True, rank=1, phase="data")

    def test_a_starved_run_is_one_alert(self, history):
        slow, _ = slower("data", 0.4)
        play(history, Rank(step=slow), Rank(step=slow))
        history.fires("TrainstatDataStarved", (14, 18), alone=True, name="train")

    def test_shared_samples_and_a_second_route_count_once(self, history):
        for rank, (speed, sharing) in enumerate([(100, 2), (100, 2), (20, None)]):
            history.rank(rank=rank)
            history.gauge("training_samples_per_second", speed, rank=rank, name="train")
            history.gauge("training_ranks_per_sample", sharing, rank=rank)
        history.records({"trainstat:run_throughput:avg": 40, "trainstat:rank_live:count": 3})

    def test_a_slow_machines_ranks_are_warned_of_within_two_minutes(self, history):
        slow, peer = slower("backward", 0.1)
        play(history, Rank(step=peer), Rank(step=peer), Rank(step=slow), Rank(step=slow))
        history.fires(self.alert, warned(10), count=2, alone=True, phase="backward")

    @pytest.mark.parametrize("name", ["val", "evalSet", "retrieval"])
    def test_only_an_evaluation_may_wait_for_data(self, history, name):
        play(history, Rank(step=slower("data", 0.4)[0], loop=name))
        if name == "retrieval":
            history.fires("TrainstatDataStarved", (14, 18), name=name)
        else:
            history.quiet()


def test_an_alert_that_does_not_exist_is_not_quiet(history):
    with pytest.raises(AssertionError, match="no such alert"):
        history.quiet("NoSuchAlert")


class TestLoss:
    alert = "TrainstatLossNotFinite"

    def test_names_the_rank_whose_loss_is_not_finite_but_no_other_key(self, history):
        for rank, count in enumerate([0, steps(0, (10, 1))]):
            history.rank(rank=rank)
            history.gauge("training_nonfinite_total", count, rank=rank, name="train", key="loss")
            for key in ("grad_norm", "best_loss", "loss_scale"):
                history.counter("training_nonfinite_total", 1, rank=rank, name="train", key=key)
        history.fires(self.alert, (9.5, 10, 18.5, 21), rank=1, key="loss", severity="critical")

    def test_fires_for_one_from_before_the_first_scrape(self, history):
        history.rank()
        history.gauge("training_nonfinite_total", steps(None, (5, 1)), name="a", key="val_Loss")
        history.fires(self.alert, (4.5, 5, 14, 16))


class TestHostMemory:
    alert = "TrainstatHostMemoryFilling"

    def ranks(self, history, *gib, run="r", limit=100):
        for rank, used in enumerate(gib):
            own = {"run": run, "rank": rank}
            history.rank(**own)
            history.counter("training_global_step", 1, name="train", **own)
            history.gauge("rank_info", 1, host="node", version="1", **own)
            history.gauge("rank_memory_bytes", lambda t, used=used: GIB * at(used, t), **own)
            history.gauge("rank_memory_limit_bytes", GIB * limit, **own)

    def test_names_the_rank_that_fills_a_shared_limit_or_its_own(self, history):
        self.ranks(history, lambda t: 60 + t / 100, lambda t: 15 + t / 2, run="shared")
        self.ranks(history, 90, lambda t: 70 + t / 2, run="own")
        history.fires(self.alert, (19, 26), count=2, rank=1, host="node")

    def test_ignores_warm_up_a_sawtooth_a_slow_leak_and_a_full_but_steady_host(self, history):
        self.ranks(history, lambda t: 8 * min(t, 10), run="warm-up")
        self.ranks(history, lambda t: 50 + 3 * (t % 15), run="sawtooth")
        self.ranks(history, lambda t: 10 + t / 10, run="slow")
        self.ranks(history, 99, run="steady")
        history.quiet(self.alert)
