"""torch.distributed.checkpoint. Each run takes 30 more steps of one epoch, on any number of ranks.

batchwire serve batchwire_server.pipeline.demo:train
torchrun --nproc-per-node 2 with_dcp.py http://127.0.0.1:8470 checkpoint
torchrun --nproc-per-node 3 with_dcp.py http://127.0.0.1:8470 checkpoint
"""

import os
import sys
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader

url, checkpoint = sys.argv[1:]
dist.init_process_group("gloo")
loader = RemoteLoader(url, "train", batch_size=200)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.EmbeddingBag(100, 4, padding_idx=0))
optimizer = torch.optim.SGD(model.parameters(), lr=10)

state = {"model": model, "loader": loader}  # The loader is Stateful as it is.
if os.path.exists(checkpoint):
    dcp.load(state, checkpoint_id=checkpoint)

for input_ids, _, labels in islice(loader, 30):
    optimizer.zero_grad()
    cross_entropy(model(input_ids), labels).backward()
    optimizer.step()

dcp.save(state, checkpoint_id=checkpoint)
if dist.get_rank() == 0:
    print("epoch {epoch}: {consumed} of {draws} samples done".format(**loader.state_dict()))
dist.destroy_process_group()
