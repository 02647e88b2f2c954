"""Calls of a known form take the short way, and count as a close look would count them."""

import random

import pytest
import torch
from torch import nn

from tests.integrations.torch.test_finder import find
from tests.support.scrape import collect
from trainstat.integrations.torch.patching import probes
from trainstat.store.store import DEFAULT

WORDS, WIDTH = 10, 4
TOTALS = "samples_total", "tokens_total", "flops_total", "global_step"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, memory=None, *, times=1, position_ids=None):
        x = self.embedding(input_ids)
        for _ in range(times):
            x = self.layer(x)
        return x if memory is None else x + self.layer(memory).mean()


CALLS = {
    "alone": lambda model, ids, size: model(ids),
    "by keyword": lambda model, ids, size: model(input_ids=ids),
    "with a second tensor": lambda model, ids, size: model(ids, torch.ones(size, WIDTH)),
    "with a number": lambda model, ids, size: model(ids, None, times=size),
    "twice": lambda model, ids, size: model(ids) + model(ids.flip(0), torch.ones(size, WIDTH)),
}


class Job:
    def __init__(self, seed=0):
        self.random, self.model, self.criterion = random.Random(seed), Model(), nn.MSELoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def loss(self, call):
        rows, length, size = (self.random.choice(sizes) for sizes in ((2, 3), (4, 6), (1, 2)))
        output = call(self.model, torch.randint(WORDS, (rows, length)), size)
        return self.criterion(output, torch.zeros_like(output))

    def train(self, call, steps):
        for _ in range(steps):
            self.loss(call).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def evaluate(self, call):
        self.model.eval()
        with torch.no_grad():
            self.loss(call)
        self.model.train()


def totals():
    DEFAULT.refresh(final=True)
    metrics = collect()
    return {total: metrics.value(f"training_{total}", name="train") for total in TOTALS}


@pytest.mark.parametrize("call", CALLS)
def test_forms_that_have_been_seen_need_no_close_look(call, looks, now):
    find()
    (job := Job()).train(CALLS[call], 250)
    looks.clear()
    job.train(CALLS[call], 20)
    assert looks == []


@pytest.mark.parametrize("seed", range(12))
def test_the_totals_are_those_of_a_close_look_at_every_call(seed, looks, monkeypatch, now):
    def run():
        find()
        looks.clear()
        torch.manual_seed(seed)
        job = Job(seed)
        calls = job.random.sample([*CALLS.values()], 2)
        for _ in range(12):
            job.train(call := job.random.choice(calls), job.random.randrange(60))
            if job.random.random() < 0.3:
                job.evaluate(call)
            now.seconds += job.random.choice((0, 2, 11))
        found = totals(), [weight.tolist() for weight in job.model.parameters()]
        DEFAULT.clear()
        return found, len(looks)

    short, few = run()
    monkeypatch.setattr(probes, "allow_usual_steps", lambda thread, allowed: None)
    close, many = run()
    assert (short, None in short[0].values()) == (close, False)
    assert few < many


def test_packed_sequences_are_counted_although_their_shapes_stay(now):
    def packed(starts):
        positions = torch.ones(1, 6, dtype=torch.long)
        positions[0, :starts] = 0
        return lambda model, *_: model(input_ids=positions + 1, position_ids=positions)

    find()
    (job := Job()).train(packed(2), 30)
    job.train(packed(3), 30)
    assert totals()["samples_total"] == 30 * (2 + 3)


def test_a_matrix_that_proves_to_be_no_table_has_tokens_in_every_form(now):
    class Fields(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.offsets = nn.Embedding(WORDS, WIDTH), torch.zeros(4)

        def forward(self, x):
            return self.embedding(x)

    def of_length(length):
        return lambda *_: model(torch.randint(WORDS, (2, length)))

    find()
    job, model = Job(), Fields()
    job.train(of_length(4), 30)
    job.train(of_length(5), 1)
    before = totals()["tokens_total"]
    job.train(of_length(4), 30)
    assert totals()["tokens_total"] - before == 30 * 2 * 4
