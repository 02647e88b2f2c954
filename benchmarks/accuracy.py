"""Phases against the truth: jobs on gloo that sleep for a known time in each."""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import lightning
import torch
import transformers

import trainstat
from benchmarks.harness import Row
from tests.integrations import slow_job
from tests.integrations.programs.common import let_gloo_finish
from tests.integrations.timed import Parts, phases
from tests.integrations.torchrun import torchrun
from trainstat.integrations import lightning as for_lightning
from trainstat.integrations import transformers as for_transformers

STEPS, SECONDS = 20, 0.1


class Window:
    """Measures from the end of the second step to the end of the last."""

    def __init__(self):
        self.sleeper, self.readings, self.steps = slow_job.Sleeper(base=SECONDS), [], 0

    def step_ended(self):
        self.steps += 1
        if self.steps in (2, STEPS):  # no more often, since a reading adds milliseconds to `other`
            slept = Counter(self.sleeper.slept)
            self.readings.append((time.perf_counter(), Counter(phases()), slept))

    def errors(self):
        """The worst phase's error as a share of what it slept, and that of the phases' sum."""
        wall, found, slept = (b - a for a, b in zip(*self.readings, strict=True))
        worst = max(abs(found[phase] / seconds - 1) for phase, seconds in slept.items())
        return worst, abs(found.total() / wall - 1)


def under_lightning(window, parts):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = parts.model()

        def training_step(self, batch):
            return self.net(batch).sum()

        def on_train_batch_end(self, *_):
            parts.spend("other")
            window.step_ended()

        def configure_optimizers(self):
            return parts.optimizer(self)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    callbacks = [for_lightning.TrainstatCallback()]
    trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, **options)
    trainer.fit(Model(), parts.loader(2 * STEPS))


def under_the_trainer(window, parts):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": self[0](x).sum()}

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            parts.spend("other")
            window.step_ended()

    def collate(rows):
        parts.spend("data")
        return {"x": torch.ones(len(rows), 3)}

    model = Model(parts.model())
    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "max_steps": STEPS}
        transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, **options),
            data_collator=collate,
            train_dataset=[{"x": 0}] * 1000,
            optimizers=(parts.optimizer(model), None),
            callbacks=[for_transformers.TrainstatCallback(), Steps()],
        ).train()


def rows(folder: Path) -> Iterator[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with torchrun("-m", __name__, folder / "errors", log=folder / "log") as job:
        assert job.wait() == 0, (folder / "log").read_text()
    for job, (worst, total) in json.loads((folder / "errors").read_text()).items():
        result = f"worst phase {worst:.1%} off, their sum {total:.2%}"
        yield Row(f"Phases of {job}", "", "", result, "5% and 1%", worst < 0.05 and total < 0.01)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    jobs = {"a plain loop": "plain", "DDP": "ddp", "FSDP2": "fsdp"}
    jobs |= {"Lightning": under_lightning, "the Trainer": under_the_trainer}
    errors = {}
    for name, job in jobs.items():
        with trainstat.start(port=0):
            parts = Parts((window := Window()).sleeper)
            if callable(job):
                job(window, parts)
            else:
                for _ in slow_job.train(job, parts, STEPS):
                    window.step_ended()
            errors[name] = window.errors()
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(errors))
    let_gloo_finish()
    torch.distributed.destroy_process_group()
