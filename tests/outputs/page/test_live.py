"""The page on a real server's own status."""

import signal

import pytest
from playwright.sync_api import expect

import trainstat
from tests.support import wait_for
from tests.support.examples import GC, OPTIMIZATION
from tests.support.scrape import scrape

pytestmark = pytest.mark.full


def test_charts_and_a_seldom_reported_pool_outlast_a_reload(port, visit):
    trainstat.start(run="job")
    wait_for(lambda: scrape(port) is not None, timeout=120)
    page = visit()
    trainstat.log({"loss": 0.25})
    for stats in (GC, OPTIMIZATION, trainstat.MemoryPoolStats(pool_hits=3000, pool_misses=1000)):
        trainstat.record(stats)
    expect(page.locator(".reports h3")).to_contain_text(["Garbage collection", "optimisation"])
    expect(page.locator("[data-chart=loss] li")).to_have_text("mean 0.25")
    trainstat.log({"loss": 0.125})
    expect(page.locator("[data-chart=loss] li")).to_have_text("mean 0.125")

    page.reload()
    page.locator("[data-chart=loss] .plot").focus()

    def earlier_value():
        page.keyboard.press("ArrowLeft")
        return page.inner_text("[data-chart=loss] li") == "mean 0.25"

    wait_for(earlier_value, timeout=120)
    # The pool was reported once, and many polls ago.
    expect(page.locator("td[data-label='Recent hits']")).to_have_text("75%")


def test_each_rank_shows_its_state_in_order_behind_a_token(jobs, visit):
    ranks = {rank: jobs.rank(rank, TRAINSTAT_TOKEN="sesame") for rank in (10, 2, 1, 0)}
    ranks[10].process.send_signal(signal.SIGSTOP)
    ranks[2].process.kill()
    ranks[1].end()
    page = visit(http_credentials={"username": "", "password": "sesame"})
    expect(page.locator("td .state")).to_have_text(["running", "finished", "died", "silent"])
    expect(page.locator("[data-cause=crash] .where")).to_contain_text("rank 2")


def test_a_crash_stays_after_its_metrics_have_gone(jobs, port, visit):
    jobs.command("-m", "trainstat", "serve", "--linger", 0)
    wait_for(lambda: scrape(port) is not None, timeout=120)
    job = jobs.rank(0, TRAINSTAT_LINGER=0)
    page = visit()
    expect(page.locator("td .state")).to_have_text("running")
    job.send("{}['missing']")
    assert job.end() == 1
    wait_for(lambda: not scrape(port).states())
    page.reload()
    expect(page.locator("article > header")).to_contain_text("raised KeyError")
    page.get_by_role("button", name="Show rank 0").click()
    expect(page.locator(".stack p")).to_contain_text("KeyError")


def test_the_demo_shows_a_reason_and_a_piece_of_advice(jobs, port, visit):
    jobs.command("-m", "trainstat", "serve")
    wait_for(lambda: scrape(port) is not None, timeout=120)
    demo = "-m", "trainstat", "demo", "--ranks", 1, "--run"
    jobs.command(*demo, "saves", "--save-every", 30)
    jobs.command(*demo, "greedy", "--fault", "memory", "--fault-after", 1)
    page = visit()
    expect(page.locator("[data-cause=crash] h2")).to_have_text("crashed (host_memory)")
    expect(page.locator("[data-cause=crash] p")).to_contain_text("ask for more memory")
    advice = page.locator(".advice [data-kind=blocking_checkpoints]")
    expect(advice).to_contain_text("% of the time. Save less often", timeout=180_000)
