"""The page on a phone, by keyboard, in the dark, with many ranks, and while it updates."""

import pytest
from playwright.sync_api import expect

from tests.support import documents
from tests.support.documents import NOW, busy_rank, crashed_run, hung_run, pool, run
from trainstat.model.status import Chart, Line

pytestmark = pytest.mark.full

PHONE = {"viewport": {"width": 360, "height": 640}}
# The text of every element that reaches past the screen's edge or hides some of its own.
CUT_OFF = """() => [...document.querySelectorAll("main *")].filter((node) =>
    node.getBoundingClientRect().right > innerWidth ||
    (getComputedStyle(node).overflowX !== "visible" && node.scrollWidth > node.clientWidth + 1)
).map((node) => node.textContent)"""
# For each piece of text, the green of its colour and of what is behind it.
GREENS = r"""() => [...document.querySelectorAll("h2, p, td, .state, .dim, time")].map((node) => {
    let back = node;
    while (getComputedStyle(back).backgroundColor === "rgba(0, 0, 0, 0)") back = back.parentNode;
    const colours = [getComputedStyle(node).color, getComputedStyle(back).backgroundColor];
    return colours.map((colour) => +colour.match(/\d+/g)[1]);
})"""


def test_scroll_focus_and_selection_outlast_an_update(show, server):
    page = show(hung_run(seconds=99), **PHONE)
    button = page.get_by_role("button", name="Rank 1", exact=True)
    button.press("Enter")
    page.evaluate("""() => {
        const text = document.querySelector(".finding p").firstChild;
        const start = text.data.indexOf("model.py:88");
        getSelection().setBaseAndExtent(text, start, text, start + "model.py:88".length);
        scrollTo(0, 300);
    }""")
    top = button.bounding_box()["y"]

    server.status = documents.status(hung_run(seconds=100))
    expect(page.locator(".finding p")).to_contain_text("for 100 s")
    assert page.evaluate("getSelection().toString()") == "model.py:88"
    assert page.evaluate("scrollY") > 0
    assert button.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(button).to_be_focused()
    expect(page.locator(".details")).to_be_visible()


@pytest.mark.parametrize("width", [360, 1280])
def test_every_column_and_the_whole_of_a_long_name_fit_the_screen(show, width):
    names = ["model.encoder.layers.attention" * 4 + end for end in (".query", ".key")]
    pools = tuple(pool(name, 0.9, misses=10**6, memory_bytes=2**30) for name in names)
    ranks = (busy_rank(number, pools=pools) for number in range(2))
    page = show(run(*ranks, name=names[0]), hung_run(64), viewport={"width": width, "height": 640})
    page.get_by_role("button", name="Show rank").click()
    for name in names:
        expect(page.get_by_role("table", name="Pools").get_by_text(name)).to_be_visible()
    for cell in page.locator("tr.rank").first.locator("td").all():
        expect(cell).to_be_visible()
    assert page.evaluate(CUT_OFF) == []


def test_on_a_phone_every_button_has_room_for_a_finger(show):
    page = show(hung_run(64), crashed_run(), **PHONE)
    heights = page.locator("button, a").evaluate_all("all => all.map((each) => each.offsetHeight)")
    assert len(heights) > 70
    assert min(heights) >= 44


@pytest.mark.parametrize("width", [360, 1000, 1280])
def test_time_labels_do_not_touch(show, width):
    charts = tuple(Chart(key, key, "", (Line("mean", (1, 2)),)) for key in "abcdef")
    runs = (
        run(busy_rank(0), name=str(span), chart_times=(NOW + 1 - span, NOW + 9), charts=charts)
        for span in (2, 10, 30, 70, 88, 110, 230, 700, 1790)
    )
    page = show(*runs, viewport={"width": width, "height": 640})
    gaps = page.locator(".plot").evaluate_all("""plots => plots.map((plot) => {
        const boxes = [...plot.querySelectorAll(".x")].map((x) => x.getBoundingClientRect());
        return boxes.map((box, index) => box.left - (boxes[index - 1]?.right ?? -99));
    })""")
    assert min(map(min, gaps)) >= 8


def test_among_64_ranks_the_odd_one_is_listed_and_any_is_reached_by_keyboard(show):
    page = show(hung_run(64, culprit=41))
    expect(page.locator(".tile")).to_have_count(64)
    expect(page.locator(".tile.bad")).to_have_text(["41"])
    expect(page.locator("tr.rank .toggle")).to_have_text(["0", "1", "2", "3", "41"])

    page.get_by_role("button", name="job", exact=True).focus()
    for key in ("Tab", "End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("[data-rank='62'] + .details")).to_contain_text("node7")
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Rank 0", exact=True)).to_be_focused()

    page.get_by_role("button", name="List all 64 ranks").press("Enter")
    expect(page.locator("tr.rank")).to_have_count(64)


@pytest.mark.parametrize(("scheme", "sign"), [("light", -1), ("dark", 1)])
def test_all_text_contrasts_with_its_background(show, scheme, sign):
    page = show(hung_run(), color_scheme=scheme)
    assert min(sign * (text - back) for text, back in page.evaluate(GREENS)) > 100
