import pickle
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.loops import loop
from tests.integrations.timed import SECONDS, Parts, phases
from tests.support import ROOT, wait_for
from tests.support.scrape import collect, scrape
from trainstat.integrations.lightning import TrainstatCallback
from trainstat.integrations.torch import instrument


class Model(lightning.LightningModule):
    """It keeps its own account of what it was given, and never calls its own `forward`."""

    def __init__(self, spend=lambda activity: None):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.spend, self.losses, self.trained, self.validated = spend, [], [], []

    def training_step(self, batch, batch_idx):
        self.spend("forward")
        loss = self.net(torch.as_tensor(batch[0])).square().mean()
        self.trained.append(len(batch[0]))
        self.losses.append(loss.item())
        return loss

    def on_after_backward(self):
        self.spend("backward")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.spend("validation")
        if not self.trainer.sanity_checking:
            self.validated.append(len(batch[0]))

    def test_step(self, batch, batch_idx):
        pass

    def predict_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(samples, **options):
    return DataLoader(TensorDataset(torch.ones(samples, 3)), batch_size=4, **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=[*callbacks], enable_checkpointing=saving, **quiet, **options
    )


def test_counts_accumulated_and_uneven_batches_and_validation_apart():
    callback = TrainstatCallback(tokens=lambda batch: batch[0].numel())
    options = {"max_epochs": 2, "accumulate_grad_batches": 4, "val_check_interval": 3}
    trainer(callback, **options).fit(model := Model(), batches(22), [batches(7), batches(2)])
    assert (sum(model.trained), sum(model.validated)) == (2 * 22, 4 * 9)
    assert loop("train") == {"samples": 44, "tokens": 132, "steps": 12, "epochs": 2, "active": 0}
    assert loop("eval") == {"samples": 36, "tokens": 108, "steps": 12, "epochs": 4, "active": 0}


def test_a_hook_that_fails_costs_one_warning_and_not_the_job(monkeypatch, warnings):
    monkeypatch.delattr(lightning.Trainer, "is_last_batch")  # as another version might
    trainer(TrainstatCallback(), max_epochs=2).fit(model := Model(), batches(22))
    assert sum(model.trained) == loop("train")["samples"] == 44
    assert ["is_last_batch" in warning for warning in warnings()] == [True]


def test_saving_with_fabric_is_a_checkpoint(tmp_path):
    instrument()
    lightning.Fabric(accelerator="cpu").save(tmp_path / "saved", {"weights": torch.ones(3)})
    assert "checkpoint" in collect().by("phase", "rank_phase_seconds_total")


def test_counts_testing_and_prediction():
    runner = trainer(TrainstatCallback())
    runner.test(Model(), batches(7), verbose=False)
    runner.predict(Model(), batches(9))
    assert (loop("test")["samples"], loop("predict")["samples"]) == (7, 9)


def test_tells_data_wait_forward_time_and_validation_apart(now):
    def spend(activity):
        now.seconds += {"data": 1, "forward": 10, "backward": 100, "validation": 1000}[activity]

    def collate(rows):
        spend("data")
        return torch.utils.data.default_collate(rows)

    runner = trainer(TrainstatCallback(), max_epochs=1, val_check_interval=2)
    runner.fit(Model(spend), batches(16, collate_fn=collate), batches(4))
    scrape = collect()
    assert scrape.value("training_data_wait_seconds_total", name="train") == 4
    assert scrape.value("training_forward_duration_seconds_sum", name="train") == 40
    assert scrape.value("training_step_duration_seconds_sum", name="train") == 444
    assert scrape.value("training_step_duration_seconds_sum", name="eval") == 2000


def test_a_resumed_run_counts_only_its_own_batches_and_whole_epochs(tmp_path):
    saving = ModelCheckpoint(tmp_path, filename="saved", every_n_train_steps=2)
    trainer(saving, max_steps=2).fit(Model(), batches(22))
    model = Model()
    runner = trainer(TrainstatCallback(), max_epochs=2)
    runner.fit(model, batches(22), ckpt_path=saving.best_model_path)
    found = loop("train")
    assert (found["samples"], found["steps"], found["epochs"]) == (sum(model.trained), 4 + 6, 1)


@pytest.mark.parametrize(
    ("options", "steps", "epochs"),
    [({"max_steps": 8}, 8, 1), ({"max_steps": 12}, 12, 2), ({"limit_train_batches": 2}, 6, 3)],
)
def test_an_epoch_that_is_cut_short_does_not_count(options, steps, epochs):
    trainer(TrainstatCallback(), max_epochs=3, **options).fit(Model(), batches(22))
    assert (loop("train")["steps"], loop("train")["epochs"]) == (steps, epochs)


def test_losses_are_identical():
    models = Model(), Model()
    for model, callbacks in zip(models, ([], [TrainstatCallback()]), strict=True):
        torch.manual_seed(0)
        trainer(*callbacks, max_epochs=2).fit(model, batches(22, shuffle=True))
    assert models[0].losses == models[1].losses


def test_a_compiled_module_gets_no_other_graph():
    class Plain(Model):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return self(batch[0]).sum()

    graphs = []
    for callbacks in ([], [TrainstatCallback()]):
        torch.compiler.reset()
        (counters := torch._dynamo.utils.counters).clear()
        trainer(*callbacks, max_epochs=1).fit(torch.compile(Plain(), backend="eager"), batches(8))
        graphs.append((dict(counters["stats"]), dict(counters["graph_break"])))
    assert graphs[0] == graphs[1]
    assert collect().value("training_forward_duration_seconds_count") == 2


def test_an_unknown_batch_costs_the_samples_and_one_warning(warnings):
    loader = batches(8, collate_fn=lambda rows: [[[1.0, 2.0, 3.0]]])
    trainer(TrainstatCallback(), max_epochs=1).fit(Model(), loader)
    assert (loop("train")["samples"], loop("train")["steps"]) == (None, 2)
    (warning,) = warnings()
    assert "samples=" in warning


def test_a_step_that_draws_its_own_batches_has_no_samples():
    class Drawing(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    trainer(TrainstatCallback(), max_epochs=1).fit(Drawing(), batches(8))
    assert (loop("train")["samples"], loop("train")["steps"]) == (None, 2)


def test_an_exception_ends_the_loop_and_the_callback_can_still_be_pickled():
    callback, model = TrainstatCallback(samples=5), Model(lambda activity: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(callback, max_epochs=1).fit(model, batches(8))
    assert loop("train")["active"] == 0
    assert not model._forward_pre_hooks
    trainer(pickle.loads(pickle.dumps(callback)), max_epochs=1).fit(Model(), batches(8))
    assert loop("train")["samples"] == 5 + 10


def test_does_nothing_when_disabled(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TRAINSTAT_DISABLED", "1")
        trainer(TrainstatCallback(), max_epochs=1).fit(Model(), batches(8), batches(8))
    assert not collect().samples


def test_belongs_to_the_older_package_name_if_that_is_the_one_in_use():
    code = """if True:
        import pytorch_lightning
        from trainstat.integrations.lightning import TrainstatCallback
        assert isinstance(TrainstatCallback(), pytorch_lightning.Callback)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


class Timed(lightning.LightningModule):
    def __init__(self, parts):
        super().__init__()
        self.net, self.parts = parts.model(), parts

    def training_step(self, batch):
        self.parts.spend("forward")  # outside any module
        return self.net(batch).sum()

    def on_train_batch_end(self, *_):
        self.parts.spend("other")

    def validation_step(self, batch):
        self.net(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["slow"] = self.parts.saved()

    def configure_optimizers(self):
        return self.parts.optimizer(self)


@pytest.mark.parametrize("weights_only", [False, True])
def test_each_phase_gets_its_time_and_no_checkpoint_is_data_wait(now, tmp_path, weights_only):
    parts = Parts(lambda phase: setattr(now, "seconds", now.seconds + SECONDS[phase]))
    options = {"every_n_train_steps": 2, "save_weights_only": weights_only}
    runner = trainer(TrainstatCallback(), ModelCheckpoint(tmp_path, **options), max_epochs=1)
    runner.fit(Timed(parts), parts.loader(4), parts.loader(2))
    expected = {phase: 4 * SECONDS[phase] for phase in ("data", "backward", "optimizer", "other")}
    assert phases() == expected | {"forward": 80, "evaluation": 4 * 11, "checkpoint": 2 * 10**5}
    assert collect().by("name", "training_data_wait_seconds_total") == {"train": 4, "eval": 2}
    assert collect().value("training_step_duration_seconds_sum", name="train") <= 4 * 11121


def test_passes_on_what_lightning_knows_right_after_a_resume(tmp_path):
    seen = []

    class Logging(Model):
        def training_step(self, batch, batch_idx):
            seen.append(
                [collect().value(f"training_{x}") for x in ("global_step", "planned_steps")]
            )
            self.log("accuracy", float("nan") if batch_idx == 2 else 0.5)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("score", 0.25)

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1e9}
    (first := trainer(max_epochs=1, **options)).fit(Model(), batches(24))
    first.save_checkpoint(tmp_path / "saved")
    runner = trainer(TrainstatCallback(), max_epochs=2, **options)
    runner.fit(model := Logging(), batches(24), batches(4), ckpt_path=tmp_path / "saved")
    assert (seen[0], collect().value("training_global_step")) == ([3, 6], 6)
    train = collect().by("key", "training_scalar", name="train")
    assert train.pop("grad_norm") > 0
    assert train == {"loss": model.losses[-1], "lr": 0.1, "accuracy": 0.5}
    assert collect().by("key", "training_scalar", name="eval") == {"score": 0.25}
    assert collect().value("training_nonfinite_total", key="accuracy") == 1


@pytest.mark.parametrize("callback", [True, False])
def test_sigterm_is_a_stop_although_lightning_exits_with_0(jobs, port, callback):
    job = jobs.script(
        f"""
sys.path.insert(0, {str(ROOT)!r})
from tests.integrations.test_lightning import *
trainstat.start()
model = Model(lambda activity: os.kill(os.getpid(), 15))
trainer(*[TrainstatCallback()] * {callback}, max_epochs=9).fit(model, batches(8))
""",
        TRAINSTAT_INSTRUMENT=int(not callback),
    )
    assert job.process.wait(300) == 0
    wait_for(lambda: scrape(port).by("reason", "rank_exit_info") == {"stopped": 1})
