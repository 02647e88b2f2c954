"""Jobs that are built to earn one kind of advice, or none."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.diagnosis.steering import Steered

pytestmark = pytest.mark.full
JOB = Path(__file__).with_name("wasteful_job.py")


@pytest.mark.parametrize(
    "ways",
    [
        {"uneven": "uneven_batches", "buckets": None, "alone,workers": "few_workers"},
        {"stages": "unbalanced_stages", "even_stages": None, "alone,compile": "recompilation"},
        {"saves": "blocking_checkpoints", "collector": "collector_pauses", "balanced": None},
    ],
    ids=" ".join,
)
def test_each_kind_with_its_share(tmp_path, ways):
    with ExitStack() as stack:
        jobs = [stack.enter_context(Steered(way, tmp_path, program=(JOB,))) for way in ways]
        for job, kind in zip(jobs, ways.values(), strict=True):
            summary = job.ended()
            assert (summary["status"], summary["findings"]) == (0, []), job.log.read_text()
            shares = {each["kind"]: each["share"] for each in summary["advice"]}
            truth = json.loads(job.orders.with_suffix(".truth").read_text())
            print(kind, shares, truth)  # for `pytest -s`
            assert shares == ({kind: pytest.approx(truth, abs=0.05)} if kind else {})
            assert ("  Advice  " in job.log.read_text()) == bool(kind)
