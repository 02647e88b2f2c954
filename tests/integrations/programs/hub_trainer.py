"""The Transformers Trainer, with accumulation, evaluation and a checkpoint."""

import common
import transformers
from torch import nn

account = common.Account()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = common.model()

    def forward(self, x, labels):
        return {"loss": account.loss(self.net, (x, labels), "train" if self.training else "eval")}


def rows(count):
    return [{"x": x, "labels": y} for x, y in common.dataset(count)]


arguments = transformers.TrainingArguments(
    ".",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    eval_strategy="epoch",
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(Model(), arguments, train_dataset=rows(22), eval_dataset=rows(7))
trainer.remove_callback(transformers.PrinterCallback)  # it prints timings
trainer.train()
account.report(planned=trainer.state.max_steps, callbacks=trainer.callback_handler.callback_list)
