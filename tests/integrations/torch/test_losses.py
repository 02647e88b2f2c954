"""The loss that is shown is the program's own, before its division by the accumulation count."""

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

from tests.integrations.torch.loop_kinds import Job, loader
from tests.integrations.torch.test_finder import find, scalars


def in_place(loss, n, _):
    loss /= n
    return loss


DIVISIONS = {
    "divided": lambda loss, n, _: loss / n,
    "in place": in_place,
    "multiplied": lambda loss, n, _: loss * (1 / n),
    "from the left": lambda loss, n, _: (1 / n) * loss,
    "by a tensor": lambda loss, n, _: loss / torch.tensor(n),
    "then scaled": lambda loss, n, scaler: scaler.scale(loss / n),
    "scaled first": lambda loss, n, scaler: scaler.scale(loss) / n,
    "term by term": lambda loss, n, _: sum([0.25 * loss / n, 0.75 * loss / n]),
    "then averaged": lambda loss, n, _: (loss / n).mean(),
    "as a vector": lambda loss, n, _: (loss.expand(3) / n).mean(),
    "as a matrix": lambda loss, n, _: (loss.expand(4, 4) / n).mean(1).mean(),
    "then summed": lambda loss, n, _: (loss / n).sum(),
    "then reshaped": lambda loss, n, _: (loss / n).view(1).unsqueeze(0).squeeze(),
    "not at all": lambda loss, n, _: loss,
}
LOSSES = {
    "a mean": mse_loss,
    "a sum over the batch size": lambda a, b: (a - b).square().sum() / len(a),
    "a summed loss over it": lambda a, b: mse_loss(a, b, reduction="sum") / len(a),
    "each row's sum over its size": lambda a, b: (
        (a - b).view(-1, 1).expand(-1, 4).sum(-1) / 4
    ).mean(),
    "a half": lambda a, b: 0.5 * mse_loss(a, b),
    "compiled": torch.compile(lambda a, b: mse_loss(a, b), backend="aot_eager"),
}


def accumulate(sizes, divide, criterion=mse_loss, count=lambda size: 4):
    """Check the loss after each pass, and return the number of passes before it was shown."""
    find()
    job, scaler = Job(), torch.amp.GradScaler("cpu", init_scale=2)
    batches, unknown = iter(loader(4 * sum(sizes))), 0
    for size in sizes:
        for _ in range(size):
            x, y = next(batches)
            meant = (loss := criterion(job.model(x), y)).item()
            divide(loss, count(size), scaler).backward()
            unknown += "loss" not in scalars()
            assert scalars().get("loss") in (None, pytest.approx(meant))
        job.update()
    assert scalars()["loss"] == pytest.approx(meant)
    return unknown


@pytest.mark.parametrize("how", DIVISIONS)
def test_any_way_of_dividing_is_undone(how):
    assert accumulate([4, 4, 1, 4, 2], DIVISIONS[how]) == (0 if how == "not at all" else 4)


@pytest.mark.parametrize("how", ["divided", "not at all"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_division_within_the_loss_stays_though_the_batch_size_is_the_count(name, how):
    accumulate([4, 4, 4, 2], DIVISIONS[how], LOSSES[name])


def test_a_group_of_one_may_be_divided_by_its_own_size():
    accumulate([4, 4, 1, 4, 1], DIVISIONS["divided"], count=lambda size: size)


@pytest.mark.parametrize("how", ["a summed loss", "a sum", "a weighted mean"])
@pytest.mark.parametrize("lengths", [(3, 7, 4), (5, 5, 5)])
def test_a_share_of_the_updates_tokens_is_undone(how, lengths):
    find()
    job = Job()
    for _ in range(2):
        for length in lengths:
            logits = job.model(torch.randn(length + 1, 3)) * torch.tensor([1.0, 2.0])
            targets = torch.tensor([0] * length + [-100])
            mean, total = cross_entropy(logits, targets), sum(lengths)
            if how == "a summed loss":
                (cross_entropy(logits, targets, reduction="sum") / total).backward()
            elif how == "a sum":
                (cross_entropy(logits, targets, reduction="none")[:-1].sum() / total).backward()
            else:
                (mean * (length / total)).backward()
        job.update()
        assert scalars()["loss"] == pytest.approx(mean.item())


def test_looking_at_a_division_recomputes_nothing():
    def loss(x):
        calls.append(None)
        return job.model(x).sum() / torch.tensor(4.0)

    find()
    job, calls = Job(), []
    checkpoint(loss, torch.ones(2, 3), use_reentrant=False).backward()
    assert len(calls) == 2


def test_a_division_after_a_checkpoint_is_undone():
    def criterion(output, target):
        return checkpoint(mse_loss, output, target, use_reentrant=False)

    assert accumulate([4, 4], DIVISIONS["divided"], criterion) == 4
