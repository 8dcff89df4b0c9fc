"""Jobs under Lightning."""

import os

import lightning
import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader
from tests.support.frameworks.history import History
from tests.support.frameworks.launcher import die

_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Model(lightning.LightningModule):
    def __init__(self, die_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.history, self.die_at = torch.nn.Linear(3, 3), History(), die_at

    def training_step(self, batch):
        batch = batch[0] if isinstance(batch, list) else batch
        if len(self.history.batches) == self.die_at and self.global_rank == 1:
            die()
        self.history.batches.append((self.current_epoch, batch["index"].tolist()))
        return cross_entropy(self.layer(batch["x"]), batch["labels"])

    def on_validation_start(self):
        self.seen = []

    def validation_step(self, batch):
        self.seen += batch["index"].tolist()
        self.log("index_sum", batch["index"].double().sum(), reduce_fx="sum", sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.history.evaluations.append((self.seen, self.trainer.callback_metrics["index_sum"].item()))

    def predict_step(self, batch):
        return batch["index"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Data(lightning.LightningDataModule):
    def __init__(self, loader):
        super().__init__()
        self.loader = loader

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return []

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def _ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def fit(url, *, saving=None, resume=None, die_at=None, style="plain", loading=None, **options):
    """`saving` holds the arguments of each `ModelCheckpoint`, and `loading` those of the training loader."""
    model = (Scheduled if style == "scheduled" else Model)(die_at)
    callbacks = [ModelCheckpoint(save_top_k=-1, **arguments) for arguments in saving or []]
    trainer = lightning.Trainer(
        devices=_ranks(), max_epochs=3, callbacks=callbacks, enable_checkpointing=bool(saving), **_QUIET, **options
    )
    loading = {"dataset": "points", **(loading or {})}
    train = RemoteLoader(url, **loading)
    held_out = RemoteLoader(url, "held_out" if loading["dataset"] == "points" else "streamed_held_out")
    if style == "two loaders":
        train = [train, RemoteLoader(url, **loading | {"dataset": "other"})]
    if style == "data module":
        trainer.fit(model, datamodule=Data(train), ckpt_path=resume, weights_only=True)
    else:
        trainer.fit(model, train, held_out, ckpt_path=resume, weights_only=True)
    return model.history.finish(model)


def resume_each(url, folder, before, after, **options):
    """An unbroken run, and then a run from each of the checkpoints that it made in every way."""
    saving = [
        {"dirpath": folder, "filename": "batch-{step}", "every_n_train_steps": 1},
        {"dirpath": folder, "filename": "validation-{step}", "save_on_train_epoch_end": False, "every_n_epochs": 1},
        {"dirpath": folder, "filename": "epoch-{step}", "save_on_train_epoch_end": True, "every_n_epochs": 2},
    ]
    unbroken = fit(url, saving=saving, loading=before, **options)
    return unbroken, {path.stem: fit(url, resume=path, loading=after, **options) for path in sorted(folder.iterdir())}


def predict(url):
    trainer = lightning.Trainer(devices=_ranks(), **_QUIET)
    return torch.cat(trainer.predict(Model(), RemoteLoader(url, "held_out"))).tolist()
