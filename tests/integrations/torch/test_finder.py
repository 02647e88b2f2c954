"""What `trainstat run` finds in an unmarked loop."""

import math
import pickle

import pytest
import torch

import trainstat
from tests.integrations.loops import loop
from tests.integrations.torch.loop_kinds import KINDS, Job, loader, synthetic
from tests.support.scrape import collect
from trainstat.fold.finder import Finder
from trainstat.integrations.torch import instrument
from trainstat.integrations.torch.monitor import Monitor
from trainstat.store.store import DEFAULT


def find():
    Monitor.of(DEFAULT).find_loops()


def weights(job):
    return [parameter.tolist() for parameter in job.model.parameters()]


@pytest.mark.parametrize("kind", KINDS)
def test_the_counts_are_exact_and_the_weights_identical(kind, warnings):
    torch.manual_seed(0)
    KINDS[kind](bare := Job())
    find()
    torch.manual_seed(0)
    expected = KINDS[kind](job := Job())
    assert weights(job) == weights(bare)
    DEFAULT.refresh(final=True)  # as the end of the program does
    train, updates = loop("train"), collect().value("training_global_step", name="train")
    found = train["samples"], train["steps"], train["epochs"], loop("eval")["samples"], updates
    assert found == expected
    assert len(warnings()) == (train["samples"] is None or kind == "a_gan_that_cycles")


def test_a_sweep_with_no_loader_counts_the_samples_of_every_model(warnings):
    find()
    for job in [Job(), Job(), Job()]:
        job.epoch(synthetic() for _ in range(5))
    assert (loop("train")["samples"], loop("train")["steps"], warnings()) == (75, 15, [])


def test_the_rate_has_the_samples_of_both_loaders_whichever_leads(now):
    find()
    job, short, long = Job(), loader(8), iter(loader(40))
    for _ in range(5):
        for first, second in zip(short, long, strict=False):
            (job.loss(first) + job.loss(second)).backward()
            job.update()
            now.seconds += 1
    assert collect().value("training_samples_per_second", name="train") == pytest.approx(8)


def scalars():
    return collect().by("key", "training_scalar")


def test_the_loss_is_the_programs_own_under_grad_scaler_and_a_skipped_update_is_none():
    find()
    job, scaler = Job(), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(loader()):
        loss = job.loss(batch) * (math.inf if index == 2 else 1)
        scaler.scale(loss).backward()
        scaler.unscale_(job.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1)
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
    assert scalars() == {"loss": loss.item(), "lr": 0.01, "grad_norm": norm.item()}
    assert collect().value("training_nonfinite_total", key="loss") == 1
    assert collect().value("training_global_step") == 5


def test_each_loss_of_a_step_has_a_key():
    find()
    KINDS["a_gan"](Job())
    assert scalars().keys() == {"loss", "loss_2", "loss_3", "lr"}


@pytest.mark.parametrize("name", ["default", "train"])
@pytest.mark.parametrize("how", ["track", "track a list", "step", "step with no loader"])
def test_a_loop_that_the_program_measures_counts_once(how, name):
    find()
    job = Job()
    instrument(job.model, name=name)
    batches = [synthetic(4)] * 5 + [synthetic(2)] if how.endswith(("list", "loader")) else loader()
    for _ in range(2):
        for batch in trainstat.track(batches, name=name) if "track" in how else batches:
            job.step(batch)
            trainstat.log({"loss": math.nan}, name=name)
            trainstat.progress(1000, name=name)
            if "step" in how:
                trainstat.step(len(batch[0]), name=name)
        job.evaluate(loader(7))
    scrape = collect()
    assert scrape.by("name", "training_samples_total") == {name: 44, "eval": 14}
    assert scrape.by("name", "training_global_step") == {name: 1000}
    assert scrape.by("name", "training_forward_duration_seconds_count") == {name: 12}
    assert scrape.by("name", "training_nonfinite_total", key="loss") == {name: 12}


def test_a_program_that_tracks_only_its_evaluation_still_gets_its_training():
    find()
    job = Job()
    job.epoch(loader())
    job.evaluate(trainstat.track(loader(7), name="held out"))
    assert collect().by("name", "training_samples_total") == {"train": 22, "held out": 7}


@pytest.mark.parametrize(
    ("shape", "turned", "samples"), [((35, 8), False, 24), ((8, 35), True, 24), ((8, 8), True, 24)]
)
def test_a_time_major_layer_shows_which_dimension_has_the_samples(shape, turned, samples, warnings):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.GRU(3, 3)

        def forward(self, x):
            return self.layer(x.transpose(0, 1) if turned else x)[0]

    find()
    for model in (Model(), *[torch.nn.GRU(3, 3)] * (not turned)):
        for _ in range(3):
            model(torch.ones(*shape, 3))[0].sum().backward()
    assert (loop("train")["samples"], warnings()) == (samples * (2 - turned), [])


def test_a_time_major_layer_that_is_never_seen_leaves_the_samples_absent(warnings):
    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.unused = torch.nn.GRU(3, 3)

    find()
    model = Model()
    for _ in range(3):
        model(torch.ones(35, 8, 3)).sum().backward()
    assert (loop("train")["samples"], loop("train")["steps"]) == (None, 3)
    assert ["batch_first" in warning for warning in warnings()] == [True]


def test_an_image_that_no_loader_has_batched_is_not_three_samples(warnings):
    find()
    model = torch.nn.Conv2d(3, 1, 1)
    for image in torch.utils.data.DataLoader(torch.ones(4, 3, 8, 8), batch_size=None):
        model(image).sum().backward()
    assert (loop("train")["samples"], loop("train")["steps"], len(warnings())) == (None, 4, 1)


def test_the_forward_time_is_that_of_all_the_modules(now):
    class Slow(torch.nn.Linear):
        def forward(self, x):
            now.seconds += self.out_features
            return super().forward(x)

    find()
    encoder, decoder = Slow(3, 2), Slow(2, 5)
    for x, _ in loader():
        decoder(encoder(x)).sum().backward()
    assert collect().value("training_forward_duration_seconds_sum") == 6 * 7


@pytest.mark.parametrize("how", ["list", "one after another", "summed", "weighted"])
def test_several_scaled_losses_are_shown_without_the_scale(how):
    find()
    job, scaler = Job(), torch.amp.GradScaler("cpu")
    zero = job.model(torch.ones(2, 3)).sum() * 0
    first, second = scaler.scale([zero + 1, zero + 2])
    if how == "one after another":
        first.backward(retain_graph=True), second.backward()
    else:
        roots = {"list": [first, second], "summed": first + second, "weighted": second * 0.375}
        torch.autograd.backward(roots[how])
    scaler.step(job.optimizer)
    losses = {"one after another": {"loss": 1, "loss_2": 2}, "weighted": {"loss": 0.75}}
    assert scalars() == {"lr": 0.01, **losses.get(how, {"loss": 3})}


def test_tracing_a_model_prints_no_warning(recwarn):
    find()
    torch.jit._trace.trace(Job().model.eval(), torch.ones(5, 3))
    assert not [caught for caught in recwarn if caught.category is torch.jit.TracerWarning]


def test_a_frozen_teacher_leaves_forward_passes_measured(warnings):
    teacher = torch.jit._freeze.freeze(torch.jit._script.script(torch.nn.Linear(3, 1).eval()))
    find()
    Job().epoch((x, teacher(x)) for x, _ in loader())
    assert (collect().value("training_forward_duration_seconds_count"), warnings()) == (6, [])


def test_gradient_clipping_can_still_be_pickled():
    original = torch.nn.utils.clip_grad_norm_
    find()
    for function in (original, torch.nn.utils.clip_grad_norm_):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_fault_in_the_finder_never_reaches_a_tracked_loop(monkeypatch, warnings):
    instrument()
    monkeypatch.setattr(Finder, "backward", None)
    Job().epoch(trainstat.track(loader()))
    assert (loop("default")["samples"], len(warnings())) == (22, 1)
