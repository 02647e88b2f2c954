"""The manual is true: its examples run, its links lead somewhere, and its tables are current."""

import re

import pytest

from scripts import metrics_page
from tests.support import ROOT, code_blocks
from tests.support.scrape import scrape
from trainstat.catalog import METRICS

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
# What the examples call "your script's".
SCRIPT = """
import torch
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.zeros(40, 4), batch_size=8)
train_step = model
"""


def test_the_metrics_page_is_current():
    assert metrics_page.PAGE.read_text() == metrics_page.render(), "run `make generate`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_every_variable_is_documented():
    pinned = re.findall(r"^TRAINSTAT_\w+", (ROOT / "tests/surface.txt").read_text(), re.M)
    documented = re.findall(r"TRAINSTAT_\w+", (ROOT / "docs/configuration.md").read_text())
    assert set(pinned) == set(documented)


def test_every_metric_named_exists():
    readme = (ROOT / "README.md").read_text()
    main = re.findall(r"^\| `\w+Stats` \|[^|]*\| `(\w+)`", readme, re.M)
    assert len(main) == 5
    named = {f"trainstat_{name}" for name in main}
    for page in MANUAL:
        named.update(re.findall(r"\btrainstat_\w+", page.read_text()))
    assert named - METRICS.keys() == set()


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    quoted = re.findall(r"`([^`]+)` on stderr", (ROOT / "docs/troubleshooting.md").read_text())
    assert quoted
    assert [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("code", code_blocks("docs/api.md", "python"))
def test_the_api_examples_run(jobs, code):
    job = jobs.command("-c", code)
    assert (job.end(), job.warnings()) == (0, [])


@pytest.mark.parametrize("code", code_blocks("README.md", "python"))
@pytest.mark.full
def test_the_readmes_examples_report_every_sample(jobs, port, code):
    job = jobs.command("-c", SCRIPT + code)
    assert job.end() == 0, job.log.read_text()
    assert scrape(port).value("training_samples_total") == 40
    assert scrape(port).states() == {"0": "finished"}
