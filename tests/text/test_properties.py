import random

import pytest

from tests.text import printing
from tests.text.samples import events, faults, records


def content(found):
    return [(record.type, repr(record.fields)) for record in found]  # repr, so that NaN equals NaN


def seeds(batch, count):
    return [(seed, random.Random(seed)) for seed in range(batch * count, (batch + 1) * count)]


def random_reads(rng):
    most = rng.choice([3, 40, 3000])
    return lambda: rng.randint(1, most)


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.full
def test_records_survive_any_wrappers_and_any_reads(batch):
    for seed, rng in seeds(batch, 150):
        text, expected = printing.log(rng)
        found = events(text, random_reads(rng))
        assert faults(found) == [], seed
        assert {record.source for record in found} == set(expected), seed
        for source, wanted in expected.items():
            assert content(r for r in found if r.source == source) == content(wanted), seed


@pytest.mark.parametrize("batch", range(2))
def test_printed_records_read_back_as_themselves(batch):
    for seed, rng in seeds(batch, 50):
        found = events(printing.log(rng)[0])
        assert repr(events("\n".join(record.to_json() for record in found))) == repr(found), seed


@pytest.mark.parametrize("joint", ["\n", " ", "\nother output\n"])
@pytest.mark.full
def test_a_record_cut_anywhere_is_never_misread_and_costs_no_later_one(joint):
    for seed, rng in seeds(0, 1500):
        (cut, lost), (whole, expected) = printing.printed(rng), printing.printed(rng)
        found = content(records(events(cut[: rng.randrange(len(cut))] + joint + whole)))
        assert found[-len(expected) :] == content(expected), seed
        assert found[: -len(expected)] == content(lost)[: len(found) - len(expected)], seed


def mutate(data, rng):
    junk = [b"{", b"}", b"[", b"]", b"(", b'"', b"\\", b",", b":", b"\r", b"\n", b"\0", b"\x1b["]
    junk += [b"GcStats {", b"\\ud800", b"\\u{d800}", b"9" * 5000, b"-", b"\xff", "²".encode()]
    for _ in range(rng.randrange(1, 20)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([rng.choice(junk), rng.randbytes(4), data[other : other + 80], b""])
        data = data[:at] + new + data[at + rng.choice([0, 1, 30]) :]
    return data


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.full
def test_damaged_logs_break_nothing_and_read_the_same_in_any_reads(batch):
    for seed, rng in seeds(batch, 100):
        data = mutate(printing.log(rng)[0].encode(), rng)
        found = events(data)  # which fails on a parser fault
        assert repr(events(data, random_reads(rng))) == repr(found), seed
        for record in records(found):
            record.to_json().encode()
