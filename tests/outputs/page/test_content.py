"""What the page says, given made-up documents."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import documents
from tests.support.documents import NOW, busy_rank, hung_run, loop, pool, rank, run
from trainstat.model.finding import Finding
from trainstat.model.status import Scalar, ShownEnding

pytestmark = pytest.mark.full

MARKUP = '<img src=x onerror="window.injected=1"></script>\\n "é"]} 1'


def colour(locator):
    return locator.evaluate("node => getComputedStyle(node).color")


def column(page, table, heading):
    return page.get_by_role("table", name=table).locator(f"td[data-label='{heading}']")


def test_a_deadlock_comes_first_with_its_rank_and_nothing_says_running(show):
    page = show(hung_run())
    finding = page.locator("main > :first-child .finding")
    expect(finding).to_contain_text("job · rank 2 · backward")
    expect(finding).to_contain_text("at model.py:88")
    expect(page.locator(".state")).to_have_text(["hung", "waiting", "waiting", "hung"])
    expect(page.locator("tr.bad")).to_contain_text(["hung in backward for 6 min"])
    expect(page).to_have_title("hang, rank 2 · trainstat")
    assert "running" not in page.inner_text("body")

    finding.get_by_role("button", name="Show rank 2").click()
    expect(page.locator(".stack li")).to_have_text(
        ["backward /job/model.py:88", "get /lib/queue.py:171"]
    )


def test_a_finding_goes_when_the_server_drops_it(show, server):
    page = show(hung_run())
    server.status = documents.status(run(*map(busy_rank, range(3))))
    expect(page.get_by_text("No findings")).to_be_visible()
    expect(page.locator(".finding, .bad, .warn")).to_have_count(0)
    expect(page).to_have_title("trainstat")


def test_a_pool_that_mostly_misses_stands_out_among_any_number_of_names(show):
    def pools(share):
        return *(pool(name, 0.99) for name in "abcd"), pool("z", share)

    loops = [loop(name, steps=1) for name in ("train", "a", "b", "c")]
    page = show(run(rank(0, pools=pools(0.99), loops=loops), rank(1, pools=pools(1 / 3))))
    expect(column(page, "Pools", "Name")).to_have_text([*"abcdz"])
    expect(column(page, "Pools", "On rank")).to_have_text([*"00001"])
    expect(column(page, "Loops", "Name")).to_have_text(["train", *"abc"])
    for table, heading in (("Pools", "Recent hits"), ("Ranks", "Pool hits")):
        shares = column(page, table, heading).locator(".hits")
        assert [shares.first.inner_text(), shares.last.inner_text()] == ["99%", "33%"]
        assert colour(shares.first) != colour(shares.last)


def test_a_slow_loader_and_slow_compute_look_different(show):
    def slow(name, phases):
        return run(busy_rank(0, phases=phases), name=name, phases=phases)

    page = show(slow("a", {"data": 0.9, "forward": 0.1}), slow("b", {"data": 0.1, "forward": 0.9}))
    loader, compute = page.locator(".time").all()
    expect(loader.locator("li")).to_have_text(["data 90%", "forward 10%"])
    expect(compute.locator("li")).to_have_text(["data 10%", "forward 90%"])
    wide, narrow = (each.locator(".bar i").first.bounding_box() for each in (loader, compute))
    assert wide["width"] / narrow["width"] == pytest.approx(9, rel=0.02)


def test_what_no_rank_measured_has_no_column_table_or_figure(show):
    page = show(run(busy_rank(0), busy_rank(1)))
    expect(page.locator("th")).to_have_text(
        ["Rank", "State", "Where its time goes", "Step", "Step time", "Samples/s", "Loss", "Memory"]
    )
    expect(page.locator("td:empty, .figures, .reports, figure")).to_have_count(0)


def test_small_numbers_are_not_zero_and_a_spoilt_loss_is_not_missing(show):
    spoilt = rank(0, scalars=(Scalar("train", "Train/Loss", None, 3),), pools=(pool("p", 0.9999),))
    figures = {"step": 50, "planned_steps": 2000, "seconds_left": 9000, "steps_per_second": 0.004}
    page = show(run(spoilt, loop="train", goodput=0.0004, **figures))
    expect(page.locator(".figures dd")).to_have_text(
        ["50 of 2,000", "2 h 30 min", "0.004", "not finite", "<0.1%"]
    )
    expect(column(page, "Pools", "Recent hits")).to_have_text(">99.9%")


def test_exporter_errors_appear_with_their_meaning(show, server):
    ranks = rank(0), rank(1, errors={"otlp": 3})
    page = show(run(*ranks))
    server.status = documents.status(run(*ranks), errors={"snapshot": 1})
    expect(page.locator(".errors li")).to_contain_text(
        ["snapshot 1 time in this server. A file", "otlp 3 times on rank 1. An OTLP push failed."]
    )


def test_runs_that_ended_long_ago_stay_with_how_they_ended(show, server):
    def ended(name, state, text, **fields):
        end = ShownEnding("any", None, NOW - 300, False, text)
        return run(rank(0, state=state, end=end), name=name, state=state, end=end, **fields)

    crash = Finding("old", "0", "crash", None, NOW - 300, "Rank 0 raised KeyError.")
    runs = (
        ended("new", "finished", "completed"),
        ended("old", "died", "raised KeyError", findings=(crash,)),
    )
    page = show(*runs)
    server.status = documents.status(*runs, findings=())
    expect(page.locator(".finding")).to_have_count(0)
    expect(page.locator("#summary")).to_have_text("2 ended")
    expect(page.locator("#empty")).to_be_hidden()
    expect(page.locator("article").last).to_contain_text("raised KeyError 5 min ago, after 5 min")
    page.get_by_role("button", name="old").click()
    expect(page.locator("article .finding")).to_contain_text("Rank 0 raised KeyError.")


def test_a_chart_has_a_time_axis_a_scale_and_values_under_the_pointer(show):
    page = show(hung_run(), timezone_id="UTC")
    expect(page.locator(".y")).to_have_text(["0", "200", "400"])
    expect(page.locator(".x")).to_have_text(["07:50", "07:55", "08:00"])
    expect(page.locator("path")).to_have_attribute("d", re.compile(r"^M[^M]+M[^M]+$"))  # one gap
    plot, width = page.locator(".plot"), page.locator(".plot").bounding_box()["width"]
    plot.hover(position={"x": 0.2 * width, "y": 20})
    expect(page.locator("figure time")).to_have_text("07:52:00")
    expect(page.locator("figure li")).to_have_text("all ranks 300")
    plot.press("Home")
    plot.press("ArrowRight")
    expect(page.locator("figure li")).to_have_text("all ranks 200")


@pytest.mark.parametrize("name", [MARKUP, "__proto__"])
def test_every_name_is_text(show, name):
    page = show(documents.run_named_everywhere(name))
    page.get_by_role("button", name="Show rank").click()
    expect(page.locator(".details")).to_be_visible()
    assert set(page.locator("bdi").all_text_contents()) == {
        name,
        f"rank {name}",
        f"{name}:1",
        f"{name}: {name}",
    }
    assert page.evaluate("[window.injected, document.images.length]") == [None, 0]


def test_a_lost_server_is_said_and_its_last_answer_kept_until_it_is_back(show, server):
    page = show(hung_run())
    server.http.close()
    expect(page.get_by_role("alert")).to_contain_text("No answer from the server. This is what")
    expect(page.locator(".stale .finding")).to_be_visible()
    with documents.Server():
        expect(page.get_by_text("No rank has reported yet")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_empty()


def test_a_refused_token_is_not_called_no_answer(show, server):
    server.http.token = "sesame"
    page = show(hung_run(), http_credentials={"username": "", "password": "sesame"})
    server.http.token = "changed"
    expect(page.get_by_role("alert")).to_contain_text("The server refused the token.")
    server.http.token = "sesame"
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("alert")).to_be_empty()
