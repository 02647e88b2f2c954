"""Recording from wherever Python can run code. In processes of their own, as they take signals."""

import threading
import tracemalloc

from tests.support.examples import GC
from trainstat import catalog
from trainstat.adapters import Adapter, recorded
from trainstat.store.channel import Channel

EVERYWHERE = """
import gc, itertools, signal, threading
from trainstat import catalog
from trainstat.store.store import DEFAULT

def freed():
    return DEFAULT.read().get("default", {}).get(catalog.GC_FREED, 0)

def record(calls):
    next(calls)
    trainstat.record(GcStats(freed_bytes=1))

def work():
    for _ in range(50_000):
        record(threads)
        cycle = []; cycle.append(cycle)

threads, hooks, signals = itertools.count(), itertools.count(), itertools.count()
sys.setswitchinterval(1e-5)
gc.set_threshold(50)
gc.callbacks.append(lambda *_: record(hooks))
signal.signal(signal.SIGALRM, lambda *_: record(signals))
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
workers = [threading.Thread(target=work) for _ in range(8)]
for worker in workers:
    worker.start()
seen = []
while any(worker.is_alive() for worker in workers):
    record(threads)
    seen.append(freed())
signal.setitimer(signal.ITIMER_REAL, 0)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
gc.callbacks.clear()
result = [next(threads), next(hooks), next(signals)], freed(), seen == sorted(seen)
"""

INTERRUPTED = """
import signal
from trainstat import catalog
from trainstat.store.store import DEFAULT

armed = False
def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
hits = interrupts = 0
while interrupts < 5000:
    try:
        armed = True
        while True:
            hits += 1
            trainstat.record(MemoryPoolStats(pool_hits=hits))
    except KeyboardInterrupt:
        interrupts += 1
signal.setitimer(signal.ITIMER_REAL, 0)
trainstat.record(MemoryPoolStats(pool_hits=hits))
values = DEFAULT.read()["default"]
result = values[catalog.POOL_HITS] - hits, values[catalog.POOL_RESETS]
"""


def test_totals_are_exact_with_threads_a_gc_hook_and_a_signal_handler(jobs):
    calls, total, never_fell = jobs.python().run(EVERYWHERE)
    assert calls[0] > 400_000
    assert min(calls) > 0
    assert total == sum(calls)
    assert never_fell


def test_an_interrupt_anywhere_folds_nothing_twice(jobs):
    # A batch of a pool's totals that was folded twice would show as a reset.
    assert jobs.python().run(INTERRUPTED) == (0, 0)


def test_a_stuck_reader_blocks_nobody_and_memory_stays_flat():
    entered, release = threading.Event(), threading.Event()

    def fold(items, memo):
        if threading.current_thread() is reader:
            entered.set()
            release.wait()
        return recorded.gc(items, memo)

    channel = Channel(Adapter(fold))
    channel.add(GC)
    reader = threading.Thread(target=channel.read)
    reader.start()
    entered.wait()
    tracemalloc.start()
    for _ in range(200_000):
        channel.add(GC)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    release.set()
    reader.join()
    assert peak < 200_000  # the list alone would take 1.6 MB
    assert channel.read()[catalog.GC_CYCLES] == 200_001
