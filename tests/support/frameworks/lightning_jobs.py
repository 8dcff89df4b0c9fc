"""Jobs under Lightning."""

import os
import warnings
from types import SimpleNamespace

import lightning
import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from batchwire import RemoteLoader
from tests.support.apps.frameworks import Points, resized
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


class Recording(Model):
    def __init__(self):
        super().__init__()
        self.order, self.noise = [], []

    def on_train_batch_start(self, batch, _):
        self.order += batch["index"].tolist()
        self.noise += batch["x"].tolist()

    def test_step(self, batch):
        self.order += batch["index"].tolist()

    def configure_model(self):
        """`ModelParallelStrategy` wants one."""


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def _trainer(devices=None, **options):
    return lightning.Trainer(devices=devices or _ranks(), **{"enable_checkpointing": False, **_QUIET, **options})


def seeds(url, checkpoint):
    """For each kind of loader and each seed of the run: the indices and the augmented values of the first steps."""
    warnings.filterwarnings("error", message=".*(does not reach|set_epoch)")
    runs, reused, rank = {}, RemoteLoader(url, "other"), int(os.environ.get("RANK", 0))

    def run(loader, seed, steps=2, resume=None):
        model = Recording()
        lightning.seed_everything(seed)
        (trainer := _trainer(max_steps=steps)).fit(model, loader, ckpt_path=resume)
        return trainer, (model.order, model.noise)

    run(RemoteLoader(url, "other"), 1)[0].save_checkpoint(checkpoint)
    for seed in (1, 2):
        loaders = {
            "local": DataLoader(Points(102), batch_size=4, shuffle=True),
            "served": RemoteLoader(url, "other"),
            "reused": reused,
            "wrapped": Wrapped(RemoteLoader(url, "other")),
            "given": RemoteLoader(url, "other", seed=seed),
            "given 1": RemoteLoader(url, "other", seed=1),
            "chosen by the server": RemoteLoader(url, "seeded"),
            "unshuffled": RemoteLoader(url, "held_out"),
        }
        runs |= {(kind, seed): run(loader, seed)[1] for kind, loader in loaders.items()}
        runs["resumed", seed] = run(RemoteLoader(url, "other"), seed, 4, checkpoint)[1]
    runs["rank added", 1] = run(RemoteLoader(url, "other"), 1 + rank)[1]
    return runs


def other_trainers(url):
    """The samples that each trainer tests on, after a fit whose process group stays."""
    remote, local = RemoteLoader(url, "held_out"), DataLoader(Points(25), batch_size=4)
    _trainer(max_steps=2).fit(Model(), RemoteLoader(url, "other"), remote)

    def tested(loader, **options):
        _trainer(**options).test(model := Recording(), loader, verbose=False)
        return model.order

    seen = {"together": tested(remote, strategy=DDPStrategy())}
    for suffix, loader in [("", remote), (", local", local)]:
        seen["alone" + suffix] = tested(loader, devices=1)
        seen["split model" + suffix] = tested(loader, strategy=ModelParallelStrategy(1, 2))
    return seen


def deepspeed_batch_sizes(url):
    """Lightning's own function, on a stand-in for the strategy, which cannot be made without DeepSpeed."""

    def chosen(loader):
        (model := Model()).trainer = _trainer()
        model.trainer._data_connector.attach_dataloaders(model, train_dataloaders=loader)
        try:
            return DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=model))
        except AttributeError as error:
            return str(error)

    return [*map(chosen, [DataLoader(Points(8), 4), RemoteLoader(url, "other"), RemoteLoader(url, "listed")])]


SIZES = 8, 12, 12, 4  # Of the data in each epoch.


class Resizing(Model):
    """Changes its data in the hook named by `where`. With no `url` it makes a `DataLoader` for each epoch."""

    def __init__(self, url, where):
        super().__init__()
        self.url, self.where = url, where
        self.loader = url and RemoteLoader(url, "resized")

    def resize(self, where, epoch):
        if self.url and self.where == where and 0 < epoch < len(SIZES) and SIZES[epoch] != SIZES[epoch - 1]:
            loader = self.trainer.train_dataloader if where == "start" else self.loader
            loader.set_params(size=SIZES[epoch])

    def train_dataloader(self):
        size = SIZES[self.current_epoch]
        if self.url is None:
            return resized(size)
        if self.where == "new loader":
            return RemoteLoader(self.url, "resized", params={"size": size})
        self.resize("train_dataloader", self.current_epoch)
        return self.loader

    def val_dataloader(self):
        return []

    def on_train_epoch_start(self):
        self.resize("start", self.current_epoch)


class ResizingAtTheEnd(Resizing):
    def on_train_epoch_end(self):
        self.resize("end", self.current_epoch + 1)


def resize(url, folder, where, **options):
    """A local run, an unbroken one, and for each of its checkpoints a run under another seed, with its warnings."""

    def run(url, seed, resume=None, saving=()):
        model = (ResizingAtTheEnd if where == "end" else Resizing)(url, where)
        reloads = url is None or where not in ("start", "end")
        lightning.seed_everything(seed)
        callbacks = [ModelCheckpoint(folder, save_top_k=-1, **arguments) for arguments in saving]
        loops = {"max_epochs": len(SIZES), "reload_dataloaders_every_n_epochs": int(reloads), **options}
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", message=".*set_params")
            _trainer(callbacks=callbacks, enable_checkpointing=bool(saving), **loops).fit(model, ckpt_path=resume)
        return model.history.finish(model), [str(one.message) for one in caught if "set_" in str(one.message)]

    saving = [
        {"filename": "batch-{step}", "every_n_train_steps": 1},
        {"filename": "epoch-{step}", "save_on_train_epoch_end": True},
    ]
    local, unbroken = run(None, 1)[0], run(url, 1, saving=saving)[0]
    return local, unbroken, {path.stem: run(url, 2, path) for path in sorted(folder.iterdir())}


class ResizingValidation(Model):
    def on_validation_start(self):
        super().on_validation_start()
        self.trainer.val_dataloaders.set_params(size=SIZES[self.current_epoch])


def resize_validation(url):
    model, loader = ResizingValidation(), RemoteLoader(url, "resized")
    _trainer(max_epochs=len(SIZES), limit_train_batches=1).fit(model, RemoteLoader(url, "other"), loader)
    return model.history.evaluations
