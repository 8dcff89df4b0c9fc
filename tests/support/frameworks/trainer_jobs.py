"""Jobs under the Hugging Face Trainer."""

import json
import warnings
from collections import deque
from types import SimpleNamespace

import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
from torch.nn.functional import cross_entropy, dropout
from torch.utils.data import DataLoader, SequentialSampler
from transformers import (
    BertForSequenceClassification,  # noqa: F401 (for the example)
    DataCollatorWithPadding,
    LlamaConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from batchwire import BatchwireError, RemoteLoader
from batchwire.huggingface import RemoteTrainer
from tests.support.apps import language
from tests.support.frameworks import cpu_ranks  # noqa: F401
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


def resume_twice(url, folder, checkpoint, updates, **options):
    resumed = train(url, folder, resume=checkpoint, **options)
    return resumed, train(url, folder, resume=folder / f"checkpoint-{updates}", save_strategy="no", **options)


def batches_by_arguments(url, cases):
    """For each (dataset, loader's options, arguments), the samples of each training and evaluation batch."""
    found = {}
    for name, (dataset, loading, options) in cases.items():
        train, held_out = (RemoteLoader(url, dataset, **loading) for _ in range(2))
        train._is_offloaded = True  # Outside a trainer, such a loader follows torch's seed.
        torch.manual_seed(7)
        next(iter(train))  # A look at a batch settles nothing.
        args = TrainingArguments("unused", **_QUIET, **options)
        trainer = RemoteTrainer(model=Model(), args=args, train_dataset=train, eval_dataset=held_out)
        loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
        train.set_epoch(0)
        found[name] = [[loader.last.indices for _ in loader] for loader in loaders]
    return found


def resume_released(url, folder):
    """The released trainer left a bare dataset as it is served, and saved only the loader's state."""
    options = {"dataset": "bare", "eval_strategy": "no"}
    whole = train(url, folder, loading={"batch_size": 1, "shuffle": False, "seed": 0}, **options)
    file = folder / "checkpoint-2/trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["BatchwireState"]["follows_arguments"]
    file.write_text(json.dumps(state))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return whole, *resume_twice(url, folder / "again", file.parent, 3, **options), [str(w.message) for w in caught]


def train_on_bare(url, folder, resume=None, kind=RemoteTrainer, **options):
    """The batches of two epochs, and the warnings. With no URL the same data is local, and taken in order."""
    args = TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=2, save_steps=1, **_QUIET, **options
    )
    data = RemoteLoader(url, "bare", shuffle=False) if url else language.bare
    trainer = kind(model := Model(), args, train_dataset=data)
    trainer._get_train_sampler = SequentialSampler
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return [own for _, own in model.history.batches], "\n".join(str(one.message) for one in caught)


def remote_and_stock(url, folder, resume=None, **options):
    """Each run has a folder of its own in `folder`."""
    return [
        train_on_bare(where, folder / kind.__name__, resume and folder / kind.__name__ / resume, kind, **options)
        for where, kind in ((url, RemoteTrainer), (None, Trainer))
    ]


def resume_the_other(url, folder, **options):
    """The warnings as the remote and the local run go on from each other's checkpoint."""
    pairs = (url, "Trainer"), (None, "RemoteTrainer")
    return [train_on_bare(where, folder, folder / other / "checkpoint-1", **options)[1] for where, other in pairs]


def _language_model(is_zero=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))
    if is_zero:
        torch.nn.init.zeros_(model.lm_head.weight)
    return model


def language_losses(url):
    def trainer(data, size, kind=RemoteTrainer, is_zero=False, is_averaged=True, **options):
        sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
        args = TrainingArguments("unused", average_tokens_across_devices=is_averaged, **_QUIET, **sizes, **options)
        collator = language.collate if kind is Trainer else None
        return kind(_language_model(is_zero), args, collator, train_dataset=data, eval_dataset=data)

    def loss(*args, **options):
        return trainer(*args, **options).evaluate()["eval_loss"]

    def by_hand(size):
        """The mean by sample of each step's mean by token."""
        model, steps = _language_model(), RemoteLoader(url, "ragged", batch_size=size)
        ranks = [RemoteLoader(url, "ragged", batch_size=size, rank=rank, world_size=2) for rank in range(2)]
        total = 0.0
        for _ in zip(*ranks, strict=True):
            step = [rows[index] for one in ranks if not one.last.repeated for index in one.last.indices]
            total += len(step) * model(**language.collate(step)).loss.item()
        return total / len(steps.dataset)

    rows, both = language.rows(21), (True, False)
    found = {
        "zero": [
            loss(RemoteLoader(url, "even", batch_size=size), size, is_zero=True, is_averaged=on)
            for size in (4, 1)
            for on in both
        ],
        "ragged": [(loss(RemoteLoader(url, "ragged"), size), by_hand(size)) for size in (4, 1, 5)],
        "whole steps": [
            (
                loss(RemoteLoader(url, "ragged", sampler=range(16)), 4, is_averaged=on),
                loss(rows[:16], 4, Trainer, is_averaged=on),
            )
            for on in both
        ],
    }
    # One update over all 21 samples, whose last step has 3 on one rank and 2 on the other.
    options = {"max_steps": 1, "gradient_accumulation_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    (remote := trainer(RemoteLoader(url, "ragged"), 4, **options)).train()
    (whole := (model := _language_model())(**language.collate(rows)).loss).backward()
    norm = torch.cat([one.grad.flatten() for one in model.parameters()]).norm()
    logged = remote.state.log_history[0]
    return found | {"update": [(logged["loss"], logged["grad_norm"]), (whole.item(), norm.item())]}


def train_on_dataloaders(folder):
    rows = [{"x": torch.zeros(3), "labels": 0, "index": index} for index in range(25)]
    trainer = RemoteTrainer(
        model=(model := Model()),
        args=TrainingArguments(folder, num_train_epochs=1, save_strategy="no", **_QUIET),
        train_dataset=DataLoader(rows[:24], batch_size=3, shuffle=True),
        eval_dataset=DataLoader(rows, batch_size=1 if torch.distributed.is_initialized() else 11),
    )
    trainer.train()
    return model.history, trainer.evaluate()


def warnings_of_unused(url):
    padding = DataCollatorWithPadding(SimpleNamespace(pad_token_id=63, padding_side="right"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dataset, collator, drops in ("even", lambda rows: rows, True), ("ragged", padding, False):
            args = TrainingArguments("unused", dataloader_drop_last=drops, **_QUIET)
            RemoteTrainer(_language_model(), args, collator, eval_dataset=RemoteLoader(url, dataset)).evaluate()
    return [str(one.message) for one in caught]


class Adapter:
    """Loops as DeepSpeed's UlyssesSPDataLoaderAdapter does, with no engine. Each batch stands for two ranks'."""

    sp_world_size = 2

    def __init__(self, dl):
        self.dl, self.iter, self.micro_batches = dl, iter(dl), deque()

    def __len__(self):
        return len(self.dl) * self.sp_world_size

    def __iter__(self):
        return self

    def __next__(self):
        if not self.micro_batches:
            try:
                self.micro_batches.extend([next(self.iter)] * self.sp_world_size)
            except StopIteration:
                self.iter = iter(self.dl)
                raise
        return self.micro_batches.popleft()


class Adapted(RemoteTrainer):
    """Does with its loader what the Trainer does under Ulysses."""

    def get_sp_size(self):
        return 2

    def get_train_dataloader(self):
        config = SimpleNamespace(sp_size=2, tp_size=1, sp_backend="deepspeed")
        accelerator, self.accelerator = self.accelerator, SimpleNamespace(num_processes=1, parallelism_config=config)
        try:
            return super().get_train_dataloader()
        finally:
            self.accelerator = accelerator

    def _prepare_for_training(self, *args):
        model, loader = super()._prepare_for_training(*args)
        self.callback_handler.train_dataloader = adapter = Adapter(loader)
        return model, adapter


def under_ulysses(url, folder):
    """An unbroken run, runs from an epoch's end and from within one, and two refusals."""
    options = {"kind": "Adapted", "per_device_train_batch_size": 4, "eval_strategy": "no"}
    whole, runs = resume_each(url, folder, [17, 19], loading={"drop_last": True}, **options)
    errors = []
    within = {"loading": {"drop_last": True}, "resume": folder / "checkpoint-1"}
    for wrong in within, {"loading": {"rank": 0, "world_size": 2}}:
        try:
            train(url, folder, **options, **wrong)
        except BatchwireError as error:
            errors.append(str(error))
    return whole, runs, errors
