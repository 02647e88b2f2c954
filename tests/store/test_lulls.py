"""Work that only the interval brought about waits for the training thread's lulls."""

import time
from queue import SimpleQueue

import pytest

from tests.support import wait_for
from trainstat.model.phases import BACKWARD, FORWARD
from trainstat.runtime import lulls
from trainstat.store.faults import Faults
from trainstat.store.worker import Worker
from trainstat.tracking.threads import local


class Once(Worker):
    interval = 0.01

    def __init__(self, gives_way):
        super().__init__("test", Faults())
        self.gives_way, self.runs = gives_way, SimpleQueue()

    def job(self):
        self.interval = None
        self.runs.put("ran")
        return True


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(lulls, "PATIENCE", 600)
    monkeypatch.setattr(local.thread, "learns", True)
    monkeypatch.setattr(local.thread, "log", [None] * 1000)
    workers = []

    def start(gives_way=True):
        workers.append(worker := Once(gives_way))
        worker.start()
        return worker

    yield start
    for worker in workers:
        assert worker.request(last=True).wait(time.monotonic() + 60)
        assert worker.request not in lulls.waiting


def test_work_waits_for_a_backward_pass(start):
    worker = start()
    wait_for(lambda: worker.request in lulls.waiting)
    local.thread.enter(FORWARD, ())
    local.thread.leave(FORWARD, ())
    assert worker.request in lulls.waiting
    assert worker.runs.empty()
    local.thread.enter(BACKWARD, ())
    local.thread.leave(BACKWARD, ())
    assert worker.runs.get(timeout=60) == "ran"


def test_a_request_does_not_wait_for_a_lull(start):
    worker = start()
    wait_for(lambda: worker.request in lulls.waiting)
    assert worker.request().wait(time.monotonic() + 60)
    assert worker.runs.qsize() == 1


def test_work_is_done_if_no_lull_comes(start, monkeypatch):
    monkeypatch.setattr(lulls, "PATIENCE", 0.01)
    assert start().runs.get(timeout=60) == "ran"


def test_work_that_falls_due_in_a_lull_is_done_at_once(start):
    local.thread.enter(BACKWARD, ())
    try:
        assert start().runs.get(timeout=60) == "ran"
    finally:
        local.thread.leave(BACKWARD, ())


def test_light_work_is_done_at_once(start):
    assert start(gives_way=False).runs.get(timeout=60) == "ran"


def test_nothing_waits_in_a_job_of_long_steps(start):
    local.thread.log = [None] * 80
    assert start().runs.get(timeout=60) == "ran"


def test_nothing_waits_in_a_job_without_backward_passes(start):
    local.thread.learns = False
    assert start().runs.get(timeout=60) == "ran"
