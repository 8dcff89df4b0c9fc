"""Jobs under TRL's trainers."""

import os
import runpy
import sys
import warnings

import datasets
import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import SequentialSampler
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from batchwire import RemoteLoader, SettingsError
from batchwire.huggingface import RemoteTrainer
from tests.support.apps import chats
from tests.support.frameworks import cpu_ranks  # noqa: F401

_QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "gradient_checkpointing": False}
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}<eos> {% endgeneration %}{% else %}{{ turn.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


class RemoteSFT(RemoteTrainer, SFTTrainer):
    pass


class RemoteDPO(RemoteTrainer, DPOTrainer):
    pass


def save_models(folder):
    """A stock DataLoader draws from the generator that dropout uses, so only the model `plain` compares with one."""
    names = ["<unk>", "<eos>", "<pad>", "user", "assistant", *(f"w{number}" for number in range(50))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "chat_template": _TEMPLATE}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for name, dropout in ("plain", 0.0), ("dropout", 0.1):
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / name)
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=64, initializer_range=0.5, attention_dropout=dropout, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder / name)


def _trainer(model, folder, train, held_out, *, is_dpo=False, is_stock=False, own=None, **options):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    steps = {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "learning_rate": 0.01}
    args = (DPOConfig if is_dpo else SFTConfig)(str(folder), **_QUIET | sizes | steps | options)
    kind = [[RemoteSFT, SFTTrainer], [RemoteDPO, DPOTrainer]][is_dpo][is_stock]
    return kind(str(model), args=args, train_dataset=train, eval_dataset=held_out, **own or {})


def _losses(trainer, resume=None):
    """Of each update, and then of an evaluation."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry] + [trainer.evaluate()["eval_loss"]]


def _stock_losses(model, folder, name, **options):
    trainer = _trainer(model, folder, getattr(chats, name), None, is_stock=True, **options)
    trainer.eval_dataset, trainer._get_train_sampler = trainer.train_dataset, SequentialSampler
    return _losses(trainer)


def beside_stock(url, model, folder, name, local=None, **options):
    """The remote losses, and then the stock trainer's. The last is of a loader that is first seen by `evaluate`."""
    remote = _trainer(model, folder, RemoteLoader(url, name, shuffle=False), RemoteLoader(url, name), **options)
    found = [*_losses(remote), remote.evaluate({"other": RemoteLoader(url, name)})["eval_other_loss"]]
    stock = _stock_losses(model, folder, local or name, **options)
    return found, [*stock, stock[-1]]


def each_beside_stock(url, model, folder, cases):
    return [beside_stock(url, model, folder, name, **options) for name, options in cases]


def formatted(url, model, folder):
    return beside_stock(url, model, folder, "texts", own={"formatting_func": lambda row: chats.words(row["number"], 4)})


def on_a_local_dataloader(model, folder):
    return _losses(_trainer(model, folder, chats.final, chats.final)), _stock_losses(model, folder, "labelled")


def resumed(url, model, folder, name, **options):
    """The losses of an unbroken run, and of one from its checkpoint."""
    options |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
    return [
        _losses(_trainer(model, folder, RemoteLoader(url, name), RemoteLoader(url, name), **options), resume)
        for resume in (None, folder / "checkpoint-3")
    ]


def complaints(url, model, folder, cases):
    """For each (dataset, options), the refusal or else the warnings."""
    found = []
    for name, options in cases:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                _trainer(model, folder, RemoteLoader(url, name), None, max_steps=1, **options).train()
                found.append("\n".join(f"warned: {one.message}" for one in caught))
            except SettingsError as error:
                found.append(f"refused: {error}")
    return found


def script(path, url, cache, *arguments):
    """Runs it as a program."""
    os.environ["BATCHWIRE_URL"], datasets.config.HF_DATASETS_CACHE = url, cache
    sys.argv[1:] = map(str, arguments)
    script.kept = runpy.run_path(str(path), run_name="__main__")
