"""Calls of a known form take the short way, and count as a close look would count them."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.integrations.torch.test_finder import find
from tests.support.scrape import collect
from trainstat.integrations.torch.patching import probes
from trainstat.integrations.torch.step import backward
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


@pytest.fixture
def both_ways(looks, monkeypatch, now):
    """Run a program with the short way and without, and give its totals if they are the same."""

    def run(program):
        find()
        looks.clear()
        torch.manual_seed(0)
        result = program()
        found = totals(), result
        DEFAULT.clear()
        return found, len(looks)

    def compare(program, *, is_shorter=True):
        short, few = run(program)
        monkeypatch.setattr(probes, "allow_usual_steps", lambda thread, allowed: None)
        close, many = run(program)
        assert short == close
        assert few < many or not is_shorter
        return short[0]

    return compare


@pytest.mark.parametrize("seed", range(12))
def test_the_totals_are_those_of_a_close_look_at_every_call(seed, both_ways, now):
    def program():
        job = Job(seed)
        calls = job.random.sample([*CALLS.values()], 2)
        for _ in range(12):
            job.train(call := job.random.choice(calls), job.random.randrange(60))
            if job.random.random() < 0.3:
                job.evaluate(call)
            now.seconds += job.random.choice((0, 2, 11))
        return [weight.tolist() for weight in job.model.parameters()]

    assert None not in both_ways(program).values()


@pytest.mark.parametrize("call", ["alone", "by keyword", "with a second tensor"])
@pytest.mark.parametrize("repeated", [range(0, 200, 10), range(150, 200)], ids=["rare", "late"])
def test_a_second_pass_over_the_same_ids_adds_no_tokens(call, repeated, both_ways):
    def program():
        job = Job()
        for step, ids in enumerate(DataLoader(torch.randint(WORDS, (800, 6)), 4)):
            for _ in range(1 + (step in repeated)):
                CALLS[call](job.model, ids, 1).mean().backward()
                job.optimizer.step()

    assert both_ways(program)["tokens_total"] == 800 * 6


def test_parts_of_a_token_model_that_train_in_turns_have_their_flops(both_ways):
    def program():
        job = Job()
        for step in range(200):
            job.model.embedding.requires_grad_(step % 2 == 0)
            job.train(lambda model, *_: model(torch.randint(WORDS, (4, 8))), 1)

    product = 2 * 4 * 8 * WIDTH**2
    assert both_ways(program, is_shorter=False)["flops_total"] == 100 * (3 + 2) * product


def test_a_rare_pass_through_the_critic_to_the_generator_has_its_flops(both_ways):
    def program():
        generator, critic = nn.Linear(64, 64), nn.Linear(64, 1)
        optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], lr=0.01)
        for step in range(200):
            fake = generator(torch.randn(8, 64))
            critic(fake if step % 10 == 9 else fake.detach()).mean().backward()
            optimizer.step()

    generating, judging = 2 * 8 * 64 * 64, 2 * 8 * 64
    assert both_ways(program)["flops_total"] == 220 * generating + 420 * judging


def test_the_short_way_comes_back_after_the_count_of_flops_has_stopped(looks, monkeypatch, now):
    find()
    (job := Job()).train(CALLS["alone"], 250)
    sparse = torch.eye(WIDTH).to_sparse()
    job.model.layer.register_forward_hook(
        lambda layer, args, output: (sparse @ output[0].T).T if len(output) == 1 else None
    )
    job.train(lambda model, ids, size: model(ids[:1, :4]), 3)
    job.train(CALLS["alone"], 100)
    looks.clear()
    monkeypatch.setattr(backward, "learns", lambda *_: looks.append(1))
    job.train(CALLS["alone"], 20)
    assert (looks, totals()["flops_total"]) == ([], None)


def test_a_job_takes_the_short_way_after_one_that_accumulated_and_scaled(looks, monkeypatch, now):
    find()
    first, scaler = Job(), torch.amp.GradScaler("cpu")
    for _ in range(4):
        scaler.scale(first.loss(CALLS["alone"])).backward()
    for _ in range(4):
        (first.loss(CALLS["alone"]) / 4).backward()
    DEFAULT.clear()

    find()
    (job := Job()).train(CALLS["alone"], 250)
    looks.clear()
    monkeypatch.setattr(backward, "learns", lambda *_: looks.append(1))
    job.train(CALLS["alone"], 20)
    assert looks == []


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
