import copy
import gc
import pickle

import pytest
import torch
import transformers

from tests.integrations.loops import loop
from tests.integrations.timed import SECONDS, Parts, phases
from tests.support.scrape import collect
from trainstat.integrations.transformers import TrainstatCallback

LENGTH = 6


def rows(count):
    ids = torch.arange(count * LENGTH).reshape(count, LENGTH) % 32
    return [{"input_ids": row, "labels": row} for row in ids]


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config)


@pytest.fixture
def trainer(tmp_path):
    def build(
        *callbacks, model=None, data=None, kind=transformers.Trainer, collate=None, **options
    ):
        defaults = {
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 3,
            "num_train_epochs": 2,
            "save_strategy": "no",
        }
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        arguments = transformers.Seq2SeqTrainingArguments(tmp_path, **quiet, **defaults | options)
        return kind(
            model or tiny_gpt(),
            arguments,
            data_collator=collate,
            train_dataset=data or rows(22),
            eval_dataset=rows(7),
            callbacks=[*callbacks],
        )

    return build


def counts(samples, steps, epochs):
    tokens = samples * LENGTH
    return {"samples": samples, "tokens": tokens, "steps": steps, "epochs": epochs, "active": 0}


def test_counts_accumulated_and_uneven_batches_and_evaluation_apart(trainer, warnings):
    options = {"gradient_accumulation_steps": 4, "eval_strategy": "steps", "eval_steps": 1}
    runner = trainer(TrainstatCallback(), include_num_input_tokens_seen="all", **options)
    runner.train()
    assert loop("train") == counts(2 * 22, steps=12, epochs=2)
    assert loop("train")["tokens"] == runner.state.num_input_tokens_seen
    assert loop("eval") == counts(4 * 7, steps=12, epochs=4)
    assert collect().value("training_forward_duration_seconds_count", name="train") == 12
    assert not warnings()


def test_a_hook_that_fails_costs_one_warning_and_not_the_job(trainer, monkeypatch, warnings):
    monkeypatch.setattr("trainstat.integrations.transformers.Stated", None)
    assert trainer(TrainstatCallback()).train().global_step == 12
    assert (loop("train")["samples"], len(warnings())) == (44, 1)


def test_counts_evaluation_and_prediction_without_training(trainer):
    runner = trainer(TrainstatCallback())
    runner.evaluate()
    runner.predict(rows(4))
    assert loop("eval") == counts(7 + 4, steps=5, epochs=2)


def test_a_resumed_run_counts_only_its_own_batches_and_whole_epochs(trainer, tmp_path):
    options = {"gradient_accumulation_steps": 2}
    trainer(save_strategy="steps", save_steps=1, **options).train()
    trainer(TrainstatCallback(), **options).train(str(tmp_path / "checkpoint-1"))
    assert loop("train") == counts(2 * 22 - 8, steps=10, epochs=1)


def test_an_epoch_that_is_cut_short_does_not_count(trainer):
    trainer(TrainstatCallback(), max_steps=8).train()
    assert loop("train") == counts(22 + 8, steps=8, epochs=1)


def test_counts_a_stream(trainer):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(10))

    trainer(TrainstatCallback(), data=Stream(), max_steps=5, per_device_train_batch_size=5).train()
    assert loop("train") == counts(25, steps=5, epochs=2)


def test_tells_data_wait_forward_time_evaluation_and_logging_apart(trainer, now):
    def spend(seconds):
        now.seconds += seconds

    def collate(examples):
        spend(1 if len(examples) == 4 else 0)
        return transformers.default_data_collator(examples)

    class SlowLogger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            spend(100 if "loss" in logs else 0)

    model = tiny_gpt()
    model.lm_head.register_forward_hook(lambda layer, *_: spend(10 if layer.training else 1000))
    options = {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1, "num_train_epochs": 1}
    trainer(
        *(SlowLogger(), TrainstatCallback()),
        **{"model": model, "data": rows(16), "collate": collate, **options},
        gradient_accumulation_steps=2,
    ).train()
    scrape = collect()
    assert scrape.value("training_data_wait_seconds_total", name="train") == 4
    assert scrape.value("training_forward_duration_seconds_sum", name="train") == 40
    assert scrape.value("training_step_duration_seconds_sum", name="train") == 4 + 40 + 100
    assert scrape.value("training_step_duration_seconds_sum", name="eval") == 6000


def test_a_batch_that_the_model_sees_twice_counts_once(trainer):
    class Twice(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model(**inputs).loss

    trainer(TrainstatCallback(), kind=Twice).train()
    assert loop("train") == counts(44, steps=12, epochs=2)


def test_generation_counts_neither_its_tokens_nor_its_beams(trainer):
    options = {"predict_with_generate": True, "generation_max_length": 9, "generation_num_beams": 2}
    runner = trainer(TrainstatCallback(), kind=transformers.Seq2SeqTrainer, **options)
    runner.predict(rows(7))
    assert loop("eval") == counts(7, steps=3, epochs=1)


def test_a_batch_that_data_parallel_splits_counts_whole(trainer):
    class Splitter(torch.nn.DataParallel):
        def forward(self, input_ids, labels):
            replicas = [self.module._replicate_for_data_parallel() for _ in range(2)]
            halves = input_ids.chunk(2)
            return sum(r(input_ids=h, labels=h).loss for r, h in zip(replicas, halves, strict=True))

    class Splitting(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return Splitter(model)(**inputs)

    trainer(TrainstatCallback(), kind=Splitting).train()
    assert loop("train") == counts(44, steps=12, epochs=2)


@pytest.mark.parametrize("compiled", [{}, {"torch_compile_backend": "eager"}], ids=str)
def test_losses_are_identical(trainer, compiled):
    outcomes = []
    for callbacks in ([], [TrainstatCallback()]):
        torch.compiler.reset()
        (counters := torch._dynamo.utils.counters).clear()
        runner = trainer(*callbacks, data=rows(8), logging_steps=1, **compiled)
        runner.train()
        losses = [entry.get("loss") for entry in runner.state.log_history]
        outcomes.append((losses, dict(counters["stats"]), dict(counters["graph_break"])))
    assert outcomes[0] == outcomes[1]
    assert loop("train") == counts(16, steps=4, epochs=2)


def test_a_function_that_fails_costs_its_count_and_one_warning(trainer, warnings):
    trainer(TrainstatCallback(tokens=lambda inputs: inputs["missing"])).train()
    assert loop("train") == {**counts(44, steps=12, epochs=2), "tokens": None}
    (warning,) = warnings()
    assert "tokens=" in warning


def test_the_model_and_the_callback_can_be_copied_and_a_dropped_callback_leaves_no_hook(trainer):
    runner = trainer(callback := TrainstatCallback(), model=(model := tiny_gpt()))
    runner.evaluate()
    assert b"trainstat" not in pickle.dumps(model)
    assert not copy.deepcopy(model)._forward_pre_hooks
    assert isinstance(pickle.loads(pickle.dumps(callback)), TrainstatCallback)
    del runner, callback
    gc.collect()
    model(rows(1)[0]["input_ids"][None])
    assert not model._forward_pre_hooks


def test_does_nothing_when_disabled(trainer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TRAINSTAT_DISABLED", "1")
        trainer(TrainstatCallback(), eval_strategy="epoch").train()
    assert not collect().samples


def test_each_phase_gets_its_time(trainer, now):
    parts = Parts(lambda phase: setattr(now, "seconds", now.seconds + SECONDS[phase]))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = parts.model()

        def forward(self, input_ids, labels):
            return {"loss": self.net(input_ids[:, :3].float()).sum()}

    class Saving(transformers.Trainer):
        def _save_rng_state(self, folder):
            parts.spend("checkpoint")

    def collate(examples):
        parts.spend("data")
        return transformers.default_data_collator(examples)

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 1}
    runner = trainer(TrainstatCallback(), model=Model(), kind=Saving, collate=collate, **options)
    runner.optimizer = parts.optimizer(runner.model)
    runner.train()
    expected = {phase: 6 * SECONDS[phase] for phase in ("data", "forward", "backward", "optimizer")}
    assert phases() == expected | {"evaluation": 3 * 11, "checkpoint": SECONDS["checkpoint"]}


def test_passes_on_what_the_trainer_knows_right_after_a_resume(trainer, tmp_path):
    seen = []

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.append(
                [collect().value(f"training_{x}") for x in ("global_step", "planned_steps")]
            )

    trainer(save_strategy="steps", save_steps=7, logging_steps=2).train()
    runner = trainer(TrainstatCallback(), Watcher(), logging_steps=2, eval_strategy="epoch")
    runner.train(str(tmp_path / "checkpoint-7"))
    *_, logged, evaluated, _ = runner.state.log_history
    assert (seen[0], collect().value("training_global_step")) == ([7, 12], 12)
    keys = "loss", "grad_norm", "learning_rate"
    assert collect().by("key", "training_scalar", name="train") == {k: logged[k] for k in keys}
    assert collect().by("key", "training_scalar", name="eval") == {"loss": evaluated["eval_loss"]}


def test_a_nan_that_the_trainer_filters_from_its_log_is_counted(trainer):
    class Failing(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + (float("nan") if self.state.global_step == 11 else 0)

    trainer(TrainstatCallback(), kind=Failing, logging_steps=1).train()
    assert collect().value("training_nonfinite_total", key="loss") == 1
    assert collect().value("training_scalar", key="loss") is None


def test_tokens_leave_out_padding_where_the_trainer_does(trainer):
    data = [row | {"attention_mask": (torch.arange(LENGTH) < 4).long()} for row in rows(22)]
    runner = trainer(TrainstatCallback(), data=data, include_num_input_tokens_seen="non_padding")
    runner.train()
    assert loop("train")["tokens"] == runner.state.num_input_tokens_seen == 2 * 22 * 4


def test_an_interrupted_training_is_no_longer_active(trainer):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer(TrainstatCallback(), Interrupt()).train()
    assert loop("train") == counts(4, steps=1, epochs=0)


def test_a_long_run_counts_its_batches_with_few_close_looks(trainer, looks, now):
    trainer(TrainstatCallback(), num_train_epochs=10).train()
    assert loop("train") == counts(10 * 22, steps=60, epochs=10)
    assert len(looks) < 30
