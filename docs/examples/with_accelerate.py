"""Accelerate, with gradient accumulation. Stop it and run it again.

batchwire serve batchwire_server.pipeline.demo:train batchwire_server.pipeline.demo:test
torchrun --nproc-per-node 2 with_accelerate.py http://127.0.0.1:8470 checkpoint
"""

import os
import sys

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader

url, checkpoint = sys.argv[1:]
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
train = RemoteLoader(url, "train", batch_size=100, device=accelerator.device)  # prepare() does not move its batches.
test = RemoteLoader(url, "test", device=accelerator.device)

model = torch.nn.EmbeddingBag(100, 4, padding_idx=0)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.2))
accelerator.register_for_checkpointing(train)
if os.path.exists(checkpoint):
    accelerator.load_state(checkpoint)

for epoch in range(train.state_dict()["epoch"], 2):
    train.set_epoch(epoch)
    for input_ids, _, labels in train:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(input_ids), labels))
            optimizer.step()
            optimizer.zero_grad()
        if (train.last.step + 1) % 30 == 0:  # A multiple of 3, so no gradient is pending.
            accelerator.save_state(checkpoint)

with torch.no_grad():
    right = torch.cat([accelerator.gather_for_metrics(model(ids).argmax(1) == labels) for ids, _, labels in test])
accelerator.print(f"accuracy {right.float().mean():.3f} on {len(right)} samples")
accelerator.end_training()
