"""Plain DistributedDataParallel. Stop it at any time and run it again, on any number of ranks.

batchwire serve batchwire_server.pipeline.demo:train batchwire_server.pipeline.demo:test
torchrun --nproc-per-node 2 with_ddp.py http://127.0.0.1:8470 checkpoint.pt
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader

url, checkpoint = sys.argv[1:]
dist.init_process_group("gloo")
train = RemoteLoader(url, "train", batch_size=200)  # It finds its rank, and takes that rank's share.
test = RemoteLoader(url, "test", even_batches=False)  # Never repeats a sample.

model = torch.nn.EmbeddingBag(100, 4, padding_idx=0)
optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
parts = {"model": model, "optimizer": optimizer, "loader": train}
if os.path.exists(checkpoint):
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)
parallel = torch.nn.parallel.DistributedDataParallel(model)

for epoch in range(train.state_dict()["epoch"], 2):
    train.set_epoch(epoch)
    for input_ids, _, labels in train:
        optimizer.zero_grad()
        cross_entropy(parallel(input_ids), labels).backward()
        optimizer.step()
        if train.last.step % 20 == 0 and dist.get_rank() == 0:  # Every rank has the same state.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)

counts = torch.zeros(2, dtype=torch.int64)
with torch.no_grad():
    for input_ids, _, labels in test:
        counts += torch.tensor([(model(input_ids).argmax(1) == labels).sum(), len(labels)])
dist.all_reduce(counts)
if dist.get_rank() == 0:
    print(f"accuracy {counts[0] / counts[1]:.3f} on {counts[1]} samples")
dist.destroy_process_group()
