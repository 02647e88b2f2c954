import sys
import threading
import weakref

import pytest

from tests.support import wait_for
from tests.support.examples import GC, POOL, PROFILING
from tests.support.scrape import collect
from trainstat import MemoryPoolStats, remove, watch
from trainstat.store import watchers


def errors():
    return collect().value("exporter_errors_total", kind="watch")


def hits(name="default"):
    return collect().value("pool_hits_total", name=name)


def test_a_source_is_polled_off_the_callers_thread():
    threads = []

    def source():
        threads.append(threading.current_thread())
        return MemoryPoolStats(pool_hits=len(threads))

    watch(source)
    assert threads == []
    wait_for(lambda: (hits() or 0) >= 3)
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("source", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit"), (lambda: GC, "GcStats")],
)
def test_a_failing_source_is_counted_and_logged_once(source, cause, caplog):
    watch(source, name="bad")
    watch(lambda: POOL, name="good")
    wait_for(lambda: (errors() or 0) >= 3 and hits("good") == 90)
    (message,) = caplog.messages
    assert "'bad'" in message
    assert cause in message
    assert collect().select("gc_cycles_total") == []


def test_a_hung_source_holds_up_neither_a_scrape_nor_the_others(monkeypatch, caplog):
    monkeypatch.setattr(watchers, "HUNG_AFTER", 0.5)
    release, polls = threading.Event(), iter(range(10**6))
    watch(lambda: release.wait() and POOL, name="hung")
    watch(lambda: MemoryPoolStats(pool_hits=next(polls)), name="good")
    wait_for(lambda: (errors() or 0) >= 2)
    before = hits("good")
    wait_for(lambda: hits("good") > before)
    assert sum("'hung' has not returned" in message for message in caplog.messages) == 1
    release.set()
    wait_for(lambda: hits("hung") == 90)


def test_a_source_may_have_nothing_to_report():
    watch(lambda: None, name="later")
    watch(lambda: POOL)
    wait_for(hits)
    assert errors() == 0


def test_a_newer_source_replaces_one_of_the_same_name_and_type():
    watch(lambda: PROFILING)
    watch(lambda: POOL)
    wait_for(hits)
    watch(lambda: MemoryPoolStats(pool_hits=5))
    wait_for(lambda: hits() == 95)
    assert {hits() for _ in range(5)} == {95}
    assert collect().value("training_batches_per_second") == 32


def test_a_removed_source_ends_its_thread_and_its_late_answer_is_dropped():
    threads, release = [], threading.Event()
    watch(lambda: threads.append(threading.current_thread()) or (release.wait() and POOL))
    wait_for(lambda: collect() and threads)
    remove("default")
    release.set()
    wait_for(lambda: not threads[0].is_alive())
    assert hits() is None


def test_stats_instead_of_a_function_raises_with_the_remedy():
    with pytest.raises(TypeError, match=r"pool\.stats instead of pool\.stats\(\)"):
        watch(POOL)


@pytest.mark.parametrize(("disabled", "most_kept"), [("1", 0), ("0", 4)])
def test_sources_that_nobody_polls_do_not_pile_up(monkeypatch, disabled, most_kept):
    monkeypatch.setenv("TRAINSTAT_DISABLED", disabled)
    sources = [lambda: POOL for _ in range(50)]
    references = [weakref.ref(source) for source in sources]
    while sources:
        watch(sources.pop())
    assert sum(reference() is not None for reference in references) == most_kept


def test_a_source_that_raises_loses_its_gauges_until_it_answers_again():
    answers = [POOL]
    watch(lambda: answers[0])
    wait_for(lambda: collect().value("pool_memory_bytes") == 4096)
    answers.clear()
    wait_for(lambda: collect().value("pool_memory_bytes") is None)
    assert hits() == 90
    answers.append(POOL)
    wait_for(lambda: collect().value("pool_memory_bytes") == 4096)
    assert hits() == 90
