"""Jobs under the Hugging Face Trainer."""

import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
from torch.nn.functional import cross_entropy, dropout
from transformers import (
    BertForSequenceClassification,  # noqa: F401 (for the example)
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from batchwire import RemoteLoader
from batchwire.huggingface import RemoteTrainer
from tests.support.frameworks.history import History
from tests.support.frameworks.launcher import die

_QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True}


class Model(torch.nn.Module):
    """In evaluation, each sample's loss and prediction are its index."""

    def __init__(self, die_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.history, self.die_at, self.epoch = torch.nn.Linear(3, 3), History(), die_at, None

    def forward(self, x, labels, index):
        if not self.training:
            return {"loss": index.double().mean(), "logits": index}
        if len(self.history.batches) == self.die_at and torch.distributed.get_rank() == 1:
            die()
        self.history.batches.append((self.epoch, index.tolist()))
        return {"loss": cross_entropy(self.layer(dropout(x, 0.2)), labels)}


class Watch(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        model.epoch = int(state.epoch)

    def on_evaluate(self, args, state, control, model, metrics, **_):
        model.history.evaluations.append(metrics)


class Overriding(Trainer):
    """The usual way to give the Trainer a loader of one's own."""

    def get_train_dataloader(self):
        return self.accelerator.prepare(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(self.eval_dataset)


class Combined(RemoteTrainer, Seq2SeqTrainer):
    pass


def train(url, folder, *, kind="RemoteTrainer", dataset="points", loading=None, resume=None, die_at=None, **options):
    options = {"gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 1} | options
    model = Model(die_at)
    trainer = globals()[kind](
        model=model,
        args=TrainingArguments(folder, num_train_epochs=3, learning_rate=0.05, **_QUIET, **options),
        train_dataset=RemoteLoader(url, **{"dataset": dataset, **(loading or {})}),
        eval_dataset=RemoteLoader(url, "streamed_held_out" if loading else "held_out"),
        compute_metrics=lambda out: {"seen": out.predictions.tolist()},
        callbacks=[Watch()],
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return model.history.finish(model)


def resume_each(url, folder, updates, **options):
    """An unbroken run, and then a run from its checkpoint after each of these updates."""
    unbroken = train(url, folder, **options)
    options["save_strategy"] = "no"
    return unbroken, [train(url, folder, resume=folder / f"checkpoint-{count}", **options) for count in updates]


def evaluate(url, cases, kind="RemoteTrainer"):
    """The metrics for each (dataset, options), and the predictions for the first."""
    loaders = {str(number): RemoteLoader(url, dataset, **options) for number, (dataset, options) in enumerate(cases)}
    trainer = globals()[kind](
        model=Model(),
        args=Seq2SeqTrainingArguments("unused", include_for_metrics=["loss"], **_QUIET),
        eval_dataset=loaders,
        compute_metrics=lambda out: {"seen": out.predictions.tolist(), "losses": len(out.losses)},
    )
    return trainer.evaluate(), trainer.predict(loaders["0"]).predictions.tolist()


def evaluate_local_data():
    rows = [{"x": torch.zeros(3), "labels": 0, "index": index} for index in range(11)]
    trainer = RemoteTrainer(model=Model(), args=TrainingArguments("unused", **_QUIET), train_dataset=rows)
    trainer.train()
    return trainer.predict(rows).predictions.tolist()
