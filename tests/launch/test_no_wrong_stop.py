"""With the least patience that can be set, and pauses of three times that."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.diagnosis.steering import Steered

pytestmark = pytest.mark.full
JOB = Path(__file__).with_name("patient_job.py")


def test_healthy_jobs_run_to_their_end_with_the_same_result(tmp_path):
    how = {"program": (JOB,), "TRAINSTAT_THRESHOLDS": "hang_seconds=15"}
    how |= {"options": ("--stop-on=hang", "--stop-after=0")}
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(Steered(slow, tmp_path, **how))
            for slow in ("start", "evaluation", "checkpoint", "compilation")
        ]
        jobs.append(stack.enter_context(Steered("never", tmp_path, **how, TRAINSTAT_DISABLED="1")))
        assert [job.process.wait(400) for job in jobs] == [0] * 5
    weights = [each for job in jobs for each in re.findall("weights .*", job.log.read_text())]
    assert (len(weights), len(set(weights))) == (15, 1)
