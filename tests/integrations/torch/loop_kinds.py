"""The loops that people write. None knows of trainstat, and each returns its own count:
(training samples, training steps, epochs, evaluation samples, updates of the weights).
"""

import contextlib
import itertools
import queue
import threading

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def loader(samples=22, **options):
    return DataLoader(TensorDataset(torch.randn(samples, 3), torch.randn(samples, 1)), 4, **options)


class Job:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def loss(self, batch):
        return nn.MSELoss()(self.model(batch[0]), batch[1])

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch):
        self.loss(batch).backward()
        self.update()

    def epoch(self, batches):
        for batch in batches:
            self.step(batch)

    def evaluate(self, batches):
        self.model.eval()
        with torch.no_grad():
            for batch in batches:
                self.loss(batch)
        self.model.train()


def synthetic(rows=5):
    return torch.randn(rows, 3), torch.randn(rows, 1)


@kind
def plain(job):
    train, held_out = loader(shuffle=True), loader(7)
    job.evaluate(held_out)
    for _ in range(2):
        job.epoch(train)
        job.evaluate(held_out)
    return 44, 12, 2, 21, 12


@kind
def accumulation(job):
    for index, batch in enumerate(loader()):
        (job.loss(batch) / 3).backward()
        if index % 3 == 2:
            job.update()
    return 22, 6, 1, None, 2


@kind
def one_backward_pass_for_several_batches(job):
    losses = []
    for batch in loader():
        losses.append(job.loss(batch))
        if len(losses) == 3:
            sum(losses).backward()
            job.update()
            losses.clear()
    return 22, 6, 1, None, 2


@kind
def a_peek_and_a_trial(job):
    train, held_out = loader(), loader(7)
    job.model(next(iter(train))[0])
    kept = iter(held_out)
    next(kept)
    next(also_kept := iter(train))
    job.epoch(train)
    next(kept), next(also_kept)
    return 22, 6, 1, None, 6


@kind
def a_pass_for_statistics(job):
    train = loader()
    sum(x.mean() for x, _ in train)
    job.epoch(train)
    return 22, 6, 1, None, 6


@kind
def validation_inside_an_epoch(job):
    held_out = loader(7)
    for index, batch in enumerate(loader()):
        job.step(batch)
        if index % 2:
            job.evaluate(held_out)
    return 22, 6, 1, 21, 6


@kind
def validation_before_the_step(job):
    train, held_out = loader(), loader(3)
    for _ in range(2):
        for index, batch in enumerate(train):
            if index % 3 == 0:
                job.evaluate(held_out)
            job.step(batch)
    return 44, 12, 2, 12, 12


@kind
def evaluation_on_the_training_data(job):
    train = loader()
    for _ in range(2):
        job.epoch(train)
        job.evaluate(train)
    return 44, 12, 2, 44, 12


@kind
def evaluation_that_forgets_no_grad_or_eval(job):
    job.epoch(loader())
    job.model.eval()
    for batch in loader(7):
        job.loss(batch)
    job.model.train()
    with torch.no_grad():
        for batch in loader(9):
            job.loss(batch)
    job.epoch(loader())
    return 44, 12, 2, 16, 12


@kind
def evaluation_that_forgets_both(job):
    train, held_out = loader(), loader(7)
    for _ in range(2):
        job.epoch(train)
        sum(job.loss(batch).item() for batch in held_out)
    return 44, 12, 2, 14, 12


@kind
def evaluation_of_a_few_batches(job):
    held_out = iter(loader(100))
    for batch in loader():
        job.step(batch)
        job.evaluate(itertools.islice(held_out, 2))
    return 22, 6, 1, 48, 6


@kind
def a_break_before_the_step(job):
    for index, batch in enumerate(loader()):
        if index == 3:
            break
        job.step(batch)
    return 12, 3, 0, None, 3


@kind
def a_teacher(job):
    teacher = nn.Linear(3, 1).eval()
    for x, _ in loader():
        with torch.no_grad():
            target = teacher(x)
        job.step((x, target))
    return 22, 6, 1, None, 6


@kind
def a_model_left_in_eval_mode(job):
    job.model.eval()
    job.epoch(loader())
    return 22, 6, 1, None, 6


def adversarial_step(job, critic, optimizer, real):
    critic(real).mean().backward()
    with torch.no_grad():
        fake = job.model(torch.randn(len(real), 3))
    (-critic(fake)).mean().backward()
    optimizer.step()
    critic(job.model(torch.randn(len(real), 3))).mean().backward()
    job.update()


@kind
def a_gan(job):
    critic = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for _, real in loader():
        adversarial_step(job, critic, optimizer, real)
    return 22, 6, 1, None, 6


@kind
def a_gan_with_no_loader(job):
    critic = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for _ in range(6):
        adversarial_step(job, critic, optimizer, torch.randn(5, 1))
    return None, 6, 0, None, 6


@kind
def two_loaders(job):
    for first, second in zip(loader(), loader(24), strict=False):
        (job.loss(first) + job.loss(second)).backward()
        job.update()
    return 46, 6, 1, None, 6


@kind
def two_endless_loaders(job):
    def endless(batches):
        while True:
            yield from batches

    first, second = endless(loader(8)), endless(loader(12))
    for _ in range(7):
        (job.loss(next(first)) + job.loss(next(second))).backward()
        job.update()
    return 56, 7, 2, None, 7


@kind
def a_loader_for_each_task(job):
    tasks = iter(loader(12)), iter(loader(12))
    for task in (0, 1, 1, 0, 1, 0):
        job.step(next(tasks[task]))
    return 24, 6, 0, None, 6


@kind
def a_warm_up_whose_iterator_lives_on(job):
    train = loader()
    job.epoch(itertools.islice(kept := iter(train), 3))
    job.epoch(train)
    next(kept)
    return 34, 9, 1, None, 9


@kind
def a_thread_that_prefetches(job):
    def fill():
        for batch in loader():
            batches.put(batch)
        batches.put(None)

    batches = queue.Queue(2)
    threading.Thread(target=fill).start()
    job.epoch(iter(batches.get, None))
    return 22, 6, 0, None, 6


@kind
def activation_checkpointing(job):
    for reentrant in (True, False):
        for x, _ in loader():
            checkpoint(job.model, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
            job.update()
        job.evaluate(loader(7))
    return 44, 12, 2, 14, 12


@kind
def one_batch_ahead(job):
    batches = iter(loader())
    batch = next(batches)
    while batch is not None:
        coming = next(batches, None)
        job.step(batch)
        batch = coming
    return 22, 6, 1, None, 6


@kind
def a_new_iterator_at_each_step(job):
    train = loader(shuffle=True)
    for _ in range(5):
        job.step(next(iter(train)))
    return 20, 5, 0, None, 5


@kind
def cycling(job):
    job.epoch(itertools.islice(itertools.cycle(loader()), 18))
    return 66, 18, 1, None, 18


@kind
def a_stream(job):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.randn(3), torch.randn(1)) for _ in range(10))

    job.epoch(DataLoader(Stream(), 4))
    return 10, 3, 1, None, 3


@kind
def persistent_workers(job):
    train = loader(num_workers=1, persistent_workers=True)
    job.epoch(itertools.islice(train, 2))
    job.epoch(train)
    job.epoch(train)
    return 52, 14, 2, None, 14


@kind
def no_loader(job):
    for _ in range(4):
        for _ in range(2):
            job.loss(synthetic()).backward()
        job.update()
        job.evaluate([synthetic(9)])
    return 40, 8, 0, 36, 4


@kind
def no_loader_and_two_optimisers(job):
    first, second = (torch.optim.SGD(job.model[i].parameters(), lr=0.1) for i in (0, 2))
    for _ in range(4):
        job.loss(synthetic()).backward()
        first.step(), second.step()
    return 20, 4, 0, None, 4


@kind
def no_loader_and_a_trial_on_other_rows(job):
    job.model(torch.ones(2, 3))
    job.epoch(synthetic() for _ in range(4))
    return 20, 4, 0, None, 4


@kind
def no_loader_and_validation_with_gradients(job):
    for _ in range(4):
        job.model.train()
        job.step(synthetic())
        job.model.eval()
        job.loss(synthetic(100))
    return 20, 4, 0, 400, 4


@kind
def no_loader_and_two_views_of_a_batch(job):
    for x, y in [synthetic()] * 4:
        (job.loss((x, y)) + job.loss((-x, y))).backward()
        job.update()
    return 20, 4, 0, None, 4


@kind
def no_loader_and_a_call_for_each_sample(job):
    for _ in range(4):
        sum(job.loss(synthetic(1)) for _ in range(10)).backward()
        job.update()
    return None, 4, 0, None, 4


@kind
def a_closure(job):
    optimizer = torch.optim.LBFGS(job.model.parameters(), lr=0.01, max_iter=3)
    for batch in loader():

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := job.loss(batch)).backward()
            return loss

        optimizer.step(closure)
    return 22, 6, 1, None, 6


@kind
def a_gradient_penalty(job):
    for x, y in loader():
        (slope,) = torch.autograd.grad(job.model(x.requires_grad_()).sum(), x, create_graph=True)
        (job.loss((x, y)) + slope.norm()).backward()
        job.update()
    return 22, 6, 1, None, 6


@kind
def batches_skipped_to_resume(job):
    job.epoch(itertools.islice(loader(8002), 1995, None))
    return 22, 6, 1, None, 6


@kind
def batches_filtered_out(job):
    job.epoch(batch for index, batch in enumerate(loader()) if index % 2)
    return 10, 3, 1, None, 3


@kind
def batches_drawn_for_statistics_and_then_no_loader(job):
    list(itertools.islice(loader(800), 50))
    job.epoch(synthetic() for _ in range(4))
    return 20, 4, 0, None, 4


@kind
def a_window_of_batches_for_each_update(job):
    batches = iter(loader())
    while window := list(itertools.islice(batches, 3)):
        for batch in window:
            job.loss(batch).backward()
        job.update()
    return 22, 6, 1, None, 2


@kind
def two_batches_joined(job):
    batches = iter(loader())
    for first, second in zip(batches, batches, strict=True):
        job.step([torch.cat(pair) for pair in zip(first, second, strict=True)])
    return 22, 3, 1, None, 3


@kind
def a_gan_that_cycles(job):
    critic = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for _, real in itertools.islice(itertools.cycle(loader(8)), 7):
        adversarial_step(job, critic, optimizer, real)
    return 8, 7, 1, None, 7


@kind
def a_loader_of_single_samples(job):
    job.epoch(DataLoader([(torch.randn(3), torch.randn(1))] * 7, batch_size=None))
    return 7, 7, 1, None, 7


@kind
def a_loader_of_ready_batches(job):
    job.epoch(DataLoader([synthetic()] * 7, batch_size=None))
    return 35, 7, 1, None, 7


@kind
def pseudo_labels(job):
    for _ in range(2):
        for x, _ in loader():
            with torch.no_grad():
                target = job.model.eval()(x)
            job.model.train()
            job.step((x + 1, target))
    return 44, 12, 2, None, 12


@kind
def an_attack_on_the_evaluated_model(job):
    for _ in range(2):
        job.epoch(loader())
        job.model.eval()
        for x, y in loader(7):
            job.loss((x.requires_grad_(), y)).backward()
        job.optimizer.zero_grad()
        job.model.train()
    return 44, 12, 2, 14, 12


@kind
def updates_skipped_for_a_bad_loss(job):
    for index, batch in enumerate(loader()):
        job.step(batch) if index < 2 else job.loss(batch)
    return 22, 6, 1, None, 2


@kind
def evaluation_on_tensors_after_each_epoch(job):
    for _ in range(2):
        job.epoch(loader())
        job.evaluate([synthetic(9), synthetic(4)])
    return 44, 12, 2, 26, 12


@kind
def evaluation_on_the_training_iterator(job):
    batches = iter(loader(24))
    job.epoch(itertools.islice(batches, 2))
    job.evaluate(itertools.islice(batches, 2))
    job.epoch(batches)
    return 16, 4, 1, 8, 4


@kind
def one_batch_many_times(job):
    batch = next(kept := iter(loader()))
    job.epoch([batch] * 30)
    next(kept)
    return 120, 30, 0, None, 30


@kind
def several_updates_on_each_batch(job):
    for batch in loader():
        job.epoch([batch] * 3)
    return 22, 6, 1, None, 18


@kind
def a_sweep(job):
    for trial in [job, Job(), Job()]:
        trial.epoch(synthetic() for _ in range(4))
    return 60, 12, 0, None, 12


@kind
def a_sweep_of_single_steps(job):
    for trial in [job, *(Job() for _ in range(5))]:
        trial.step(synthetic())
    return 30, 6, 0, None, 6


@kind
def a_trainer_that_is_a_module(job):
    class Trainer(nn.Module):
        def forward(self, steps):
            job.epoch(synthetic() for _ in range(steps))

    (trainer := Trainer())(3)
    trainer(2)
    return 25, 5, 0, None, 5


@kind
def gradients_from_autograd_grad(job):
    for batch in loader():
        gradients = torch.autograd.grad(job.loss(batch), [*job.model.parameters()])
        with torch.no_grad():
            for weight, gradient in zip(job.model.parameters(), gradients, strict=True):
                weight.sub_(0.01 * gradient)
    return 22, 6, 1, None, 6


@kind
def updates_by_hand_with_accumulation(job):
    for index in range(6):
        job.loss(synthetic()).backward()
        for weight in job.model.parameters() if index % 2 else ():
            weight.data.add_(weight.grad, alpha=-0.01)
    return 30, 6, 0, None, 3


@kind
def a_time_major_language_model(job):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.recurrent = nn.Embedding(9, 3), nn.GRU(3, 3)

        def forward(self, tokens):
            return job.model(self.recurrent(self.embedding(tokens))[0])

    model = Language()
    for length in (8, 35, 35, 6):
        model(torch.ones(length, 8, dtype=torch.long)).sum().backward()
        job.update()
    return 32, 4, 0, None, 4


@kind
def training_that_moves_to_another_thread(job):
    job.epoch(loader())
    thread = threading.Thread(target=lambda: (job.epoch(loader()), job.evaluate(loader(7))))
    thread.start()
    thread.join()
    job.epoch(loader())
    return 66, 18, 3, 7, 18


@kind
def an_optimiser_that_raises(job):
    def closure():
        raise ValueError

    with contextlib.suppress(ValueError):
        torch.optim.SGD(job.model.parameters()).step(closure)
    job.epoch(loader())
    return 22, 6, 1, None, 6


@kind
def steps_that_train_nothing(job):
    with FakeTensorMode():
        Job().epoch(synthetic(1000) for _ in range(3))
    with torch.device("meta"):
        Job().epoch(synthetic(1000) for _ in range(3))
    make_fx(lambda w: ((w * w).sum().backward(), w.grad)[1])(torch.ones(3, requires_grad=True))
    torch.fx.symbolic_trace(job.model)
    job.epoch(loader())
    return 22, 6, 1, None, 6
