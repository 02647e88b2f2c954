"""Two ranks pass a loader to each framework, bare and then tracked, and print what came of it."""

import json
import logging
import os
import sys

import lightning
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset

import trainstat
from tests.integrations.programs.common import let_gloo_finish
from tests.support.scrape import collect

torch.distributed.init_process_group("gloo")
accelerator = Accelerator(cpu=True)


def loader():
    return DataLoader(torch.arange(64), batch_size=4, shuffle=True)


def drawn(batches):
    return [batch.tolist() for batch in batches]


def prepared(wrap):
    return drawn(accelerator.prepare(wrap(loader())))


def prepared_stream(wrap):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(64))

    return drawn(accelerator.prepare(wrap(DataLoader(Stream(), batch_size=4))))


def skipped(wrap):
    batches = accelerator.skip_first_batches(wrap(accelerator.prepare(loader())), 3)
    # The gradients are synchronised at the last batch, which only a prepared loader announces.
    state = accelerator.gradient_state
    return [(batch * (-1 if state.end_of_dataloader else 1)).tolist() for batch in batches]


def fabric(wrap):
    return drawn(FABRIC.setup_dataloaders(wrap(loader())))


def fitted(wrap):
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=2, **options).fit(Model(), wrap(loader()))
    return seen


def resumed(wrap):
    class Resumable:
        position = 0

        def __iter__(self):
            while self.position < 10:
                self.position += 1
                yield torch.full((2,), self.position - 1)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    folder = f"{sys.argv[1]}/{wrap.__name__}"
    first, second = wrap(Resumable()), wrap(Resumable())
    before = drawn(batch for _, batch in zip(range(3), first, strict=False))
    dcp.save({"loader": first}, checkpoint_id=folder)
    dcp.load({"loader": second}, checkpoint_id=folder)
    return before + drawn(second)


def rebuilt_out_of_reach(wrap):
    """These two were imported by name before anything was tracked."""
    return drawn(skip_first_batches(prepare_data_loader(wrap(loader())), 1))


def bare(source):
    return source


class Warnings(logging.Handler):
    count = 0

    def emit(self, record):
        Warnings.count += 1


logging.getLogger("trainstat").addHandler(Warnings())
FABRIC = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
FABRIC.launch()
results = {}
for case in (prepared, prepared_stream, skipped, fabric, fitted, resumed, rebuilt_out_of_reach):
    result = results[case.__name__] = {}
    for wrap in (bare, trainstat.track):
        torch.manual_seed(0)
        result[wrap.__name__] = case(wrap)
    result["samples"] = collect().value("training_samples_total")
    result["warnings"], Warnings.count = Warnings.count, 0
    trainstat.remove("default")
with open(f"{sys.argv[1]}/{os.environ['RANK']}.json", "w") as file:
    json.dump(results, file)
torch.distributed.barrier()
let_gloo_finish()
torch.distributed.destroy_process_group()
