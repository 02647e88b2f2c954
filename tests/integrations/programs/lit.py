"""Lightning, by the strategy that is given."""

import sys

import common
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = common.model()

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)
        self.account = common.Account(self.global_rank)

    def training_step(self, batch):
        return self.account.loss(self.net, batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.log("val_loss", self.account.loss(self.net, batch, "eval"), sync_dist=True)

    def on_train_end(self):
        self.account.report(planned=self.trainer.estimated_stepping_batches)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, **quiet
    )
    trainer.fit(Model(), common.loader(44), common.loader(14))
    trainer.save_checkpoint("saved.pt") if sys.argv[1] == "ddp" else None
