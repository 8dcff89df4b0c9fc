"""Supervised fine-tuning with TRL, on a JSON Lines file of questions and answers. Stop it and run it again.

The five marked lines let it take its data from a server. With no BATCHWIRE_URL it runs on one machine.

batchwire serve offload_trl.py:load_chats
BATCHWIRE_URL=http://127.0.0.1:8470 torchrun --nproc-per-node 2 offload_trl.py \
    --model MODEL --data data/gsm8k/test.jsonl --output_dir checkpoints
"""

import os
from dataclasses import dataclass

from datasets import load_dataset
from transformers import HfArgumentParser
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import batchwire  # batchwire
from batchwire.huggingface import RemoteTrainer  # batchwire


class RemoteSFTTrainer(RemoteTrainer, SFTTrainer): ...  # batchwire


@dataclass
class ScriptArguments:
    model: str
    data: str
    held_out: float = 0.1


def as_chat(row):
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


@batchwire.offload  # batchwire
def load_chats(path, held_out):
    rows = load_dataset("json", data_files=path, split="train")
    splits = rows.map(as_chat, remove_columns=rows.column_names).train_test_split(held_out, seed=0)
    return splits["train"], splits["test"]


def main():
    script, config = HfArgumentParser([ScriptArguments, SFTConfig]).parse_args_into_dataclasses()
    train, test = load_chats(script.data, script.held_out)
    trainer = RemoteSFTTrainer(script.model, args=config, train_dataset=train, eval_dataset=test)  # batchwire
    checkpoint = get_last_checkpoint(config.output_dir) if os.path.isdir(config.output_dir) else None
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.accelerator.print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
