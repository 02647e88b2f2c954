import random
import tracemalloc

import pytest

from tests.text.samples import (
    GC,
    GC_PRETTY,
    GC_RECORD,
    OPTIMIZED,
    events,
    faults,
    profile,
    records,
)
from trainstat.text import brackets, streams
from trainstat.text.parser import Parser


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GC[:40], "GcStats: the line ends inside it"),
        (GC_PRETTY[:40], "GcStats: cut off before line"),
        (OPTIMIZED[:-6], "no readable line for optimization_time_us"),
        ("Epoch 2 completed:\n    Time: 0.50s", "no readable line for batches"),
        (GC.replace("4096", "-4"), "freed_bytes must be a whole number, 0 or more, not -4"),
        (GC.replace("4096", "4.0"), "freed_bytes must be a whole number"),
        (GC.replace("4096", "40 96"), "freed_bytes must be a whole number"),
        (GC.replace("4096", "9" * 50), "freed_bytes is a count and must be below"),
        (GC.replace("4096", "Some(4)"), "freed_bytes must be a whole number"),
        (GC.replace("reachable: 9, ", ""), "it lacks reachable"),
        (GC.replace("reachable", "reach[default0]:able"), "it lacks reachable"),
        (GC.replace("{", "{ collected: 1,"), "collected appears twice"),
        (profile([1.0, "2s"]).strip(), "epoch_times must hold numbers"),
        (profile(total="2.5s").strip(), "total_time must be a number, not 2.5s"),
        (GC.replace("{", "{ deep: " + "(" * 99 + ")" * 99 + ","), "deeper than 64 brackets"),
    ],
)
def test_a_bad_record_is_reported_with_its_line_and_costs_no_other(text, cause):
    found = events(f"{GC}\nloading\n{text}\n{GC_PRETTY}")
    [(line, message)] = faults(found)
    assert (line, records(found)) == (3, [GC_RECORD] * 2)
    assert cause in message


def test_a_record_straight_after_a_cut_is_read():
    for end in range(len("GcStats {"), len(GC)):
        found = events(GC[:end] + GC)
        assert (records(found), len(faults(found))) == ([GC_RECORD], 1), GC[:end]


def test_a_record_that_never_goes_on_is_reported_before_the_input_ends():
    assert faults(Parser().feed(b"GcStats {\n" + b"loading\n" * 40)) == [
        (1, "GcStats: cut off before line 34")
    ]


def test_a_record_is_read_after_binary_output():
    assert records(events(random.Random(0).randbytes(1 << 20) + f"\n{GC}".encode())) == [GC_RECORD]


@pytest.mark.parametrize("pretty", [False, True])
@pytest.mark.full
def test_a_hundred_thousand_epoch_times_are_read(pretty):
    times = [index / 7 for index in range(100_000)]
    text = profile(times)
    if pretty:
        text = text.replace("{ ", "{\n    ").replace(", ", ",\n    ").replace(" }", ",\n}")
        text = text.replace("[", "[\n    ").replace("]", ",\n    ]")
    assert events(text)[0].fields["epoch_times"] == times


def test_a_longer_list_than_the_limit_is_reported(monkeypatch):
    monkeypatch.setattr(brackets, "MAX_ITEMS", 1000)
    assert events(profile([0.5] * 1001) + GC)[0].cause.endswith("more than 1,000 items")


def test_a_line_past_the_limit_is_read_in_parts():
    found = events("x" * (streams.MAX_LINE - 30) + f" {GC} {GC}")
    assert records(found) == [GC_RECORD]
    assert faults(found) == [(1, "GcStats: the line is longer than 8 MiB")]


def test_past_the_limit_of_prefixes_the_longest_silent_is_dropped():
    opened = "".join(f"{rank}: GcStats {{\n" for rank in range(streams.MAX_OPEN + 1))
    [(line, cause)] = faults(Parser().feed(opened.encode()))
    assert line == 1
    assert "4096 prefixes" in cause


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        ("", "x"),
        ("", " 50%|##  |\r"),
        ("", "{number}: GcStats {{\n"),
        ("", "{number}: 0: 0: 0: 0: 0: 0: 0: 0: 0: 0: 0: Epoch 1 completed:\n"),
        ("", "2027-01-02T03:04:05Z stdout P GcStats {{ \n"),
        ("", "    a: GcStats {{\n"),
        ("GcStats {\n", "    field_{number}: 1,\n"),
        ("ProfilingStats {\n    epoch_times: [\n", "        0.5,\n"),
    ],
)
@pytest.mark.full
def test_memory_stays_flat_past_each_limit(monkeypatch, start, endless):
    monkeypatch.setattr(streams, "MAX_LINE", 2000)
    monkeypatch.setattr(streams, "MAX_OPEN", 20)
    monkeypatch.setattr(brackets, "MAX_ITEMS", 100)
    parser, held = Parser(), []
    tracemalloc.start()
    try:
        parser.feed(start.encode())
        for half in range(2):
            numbers = range(half * 10**5, half * 10**5 + (100_000 if endless == "x" else 4000))
            parser.feed("".join(endless.format(number=number) for number in numbers).encode())
            parser.feed(b"")  # which lets go of the events
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 20_000
    assert records(parser.feed(f"\n{GC}\n".encode())) == [GC_RECORD]


def test_a_fault_in_the_parser_is_reported_and_reading_goes_on(monkeypatch):
    parser = Parser()
    with monkeypatch.context() as patch:
        patch.setattr(streams, "clean", lambda line: 1 / 0)
        assert "ZeroDivisionError" in faults(parser.feed(f"{GC}\n".encode()))[0][1]
    assert parser.feed(f"{GC}\n".encode()) == [GC_RECORD]
