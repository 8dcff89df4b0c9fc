"""The Hugging Face Trainer, on the data that with_trainer_data.py serves. Stop it and run it again.

batchwire serve with_trainer_data.py:train with_trainer_data.py:test
torchrun --nproc-per-node 2 with_trainer.py http://127.0.0.1:8470 checkpoints
"""

import sys

from transformers import BertConfig, BertForSequenceClassification, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from batchwire import RemoteLoader
from batchwire.huggingface import RemoteTrainer

url, folder = sys.argv[1:]
config = BertConfig(
    vocab_size=100, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1, num_labels=4
)
trainer = RemoteTrainer(
    model=BertForSequenceClassification(config),
    args=TrainingArguments(folder, max_steps=120, save_steps=50, learning_rate=0.01, use_cpu=True),
    train_dataset=RemoteLoader(url, "train", batch_size=32),
    eval_dataset=RemoteLoader(url, "test"),
    compute_metrics=lambda out: {
        "accuracy": (out.predictions.argmax(1) == out.label_ids).mean(),
        "samples": len(out.label_ids),
    },
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
trainer.accelerator.print("accuracy {eval_accuracy:.3f} on {eval_samples} samples".format(**trainer.evaluate()))
trainer.accelerator.end_training()
