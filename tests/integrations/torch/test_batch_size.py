"""Every batch here holds 8 samples. A wrong count is worse than none."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import trainstat
from tests.support.scrape import collect


def ones(*shape):
    return torch.ones(*shape)


IMAGES = [ones(3, 20 + index, 30) for index in range(8)]
SAME_IMAGES = [ones(3, 20, 30)] * 8
TARGETS = [{"boxes": ones(index + 1, 4)} for index in range(8)]
SEQUENCES = [ones(5 + index, 2) for index in range(8)]
FLAT = torch.cat([torch.arange(5 + index) for index in range(8)])[None]


class Graphs:
    num_graphs = property(lambda self: 8)
    x = ones(100, 4)


SAYS_HOW = {
    "x and y": [ones(8, 3, 20, 30), ones(8)],
    "four fields of one shape": [ones(8, 128)] * 4,
    "images and targets": (tuple(IMAGES), tuple(TARGETS)),
    "images of one size and targets": (SAME_IMAGES, TARGETS),
    "images and labels": (IMAGES, ones(8)),
    "images in a dict": {"images": IMAGES, "targets": TARGETS},
    "a list of images": IMAGES,
    "a list of images of one size": SAME_IMAGES,
    "channels last": [ones(20 + index, 30, 3) for index in range(8)],
    "a list of sequences": SEQUENCES,
    "a list of dicts": [{"image": image} for image in IMAGES],
    "a list of pairs": [(sequence, 1) for sequence in SEQUENCES],
    "two views": ([ones(8, 3, 20, 30)] * 2, ones(8)),
    "ten crops": ([ones(8, 3, 20, 30)] * 10, ones(8)),
    "two loaders": {"a": [ones(8, 4), ones(8)], "b": [ones(8, 4), ones(8)]},
    "boxes joined end to end": (ones(8, 3, 20, 30), ones(37, 6)),
    "packed": pack_sequence(SEQUENCES, enforce_sorted=False),
    "packed, with labels": (pack_sequence(SEQUENCES, enforce_sorted=False), ones(8)),
    "padding-free": {"input_ids": FLAT, "labels": FLAT, "position_ids": FLAT},
    "offsets": {"input_ids": FLAT, "cu_seq_lens_q": torch.arange(9)},
    "nested": torch.nested.nested_tensor(SEQUENCES, layout=torch.jagged),
    "graphs": Graphs(),
    "bags": (ones(100), ones(8), ones(8)),
    "time-major": (ones(35, 8, 2), ones(8)),
    "time-major, with lengths": {"x": ones(35, 8), "y": ones(35, 8), "lengths": ones(8)},
}
AMBIGUOUS = {
    "source and target, time-major": (ones(35, 8), ones(31, 8)),
    "a list of vectors": [ones(10)] * 8,
}


def samples(loader):
    for _ in trainstat.track(loader):
        pass
    return collect().value("training_samples_total")


@pytest.mark.parametrize("form", SAYS_HOW)
def test_a_batch_that_says_how_is_counted(form, warnings):
    assert (samples([SAYS_HOW[form]]), warnings()) == (8, [])


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_an_ambiguous_batch_is_absent_with_a_warning(form, warnings):
    assert samples([AMBIGUOUS[form]] * 2) is None
    assert ["samples=" in warning for warning in warnings()] == [True]


COLLATE = {
    "time-major": lambda rows: pad_sequence(rows),
    "time-major pairs": lambda rows: (pad_sequence(rows), pad_sequence(rows)),
    "batch-first": lambda rows: pad_sequence(rows, batch_first=True),
    "as they are": lambda rows: rows,
    "with targets": lambda rows: (rows, [{"n": ones(2)} for _ in rows]),
    "texts": lambda rows: ["text"] * len(rows),
}


@pytest.mark.parametrize("how", COLLATE)
@pytest.mark.parametrize("size", [2, 3, 6])
def test_a_data_loaders_batch_size_shows_how_to_read_its_last_batch(how, size, warnings):
    rows = [ones(7 + index, 5) for index in range(7)]
    assert (samples(DataLoader(rows, size, collate_fn=COLLATE[how])), warnings()) == (7, [])


@pytest.mark.parametrize(
    "row", ["text", ("text", ones(3)), [ones(3, 9, 9)] * 6, {"a": {"b": 1}}, (ones(4), 1)], ids=str
)
def test_default_collation_is_always_right(row):
    assert samples(DataLoader([row] * 7, 4)) == 7
