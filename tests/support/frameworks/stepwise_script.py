"""An Accelerate script whose schedule has no end, and is sized as for a `DataLoader`."""

import sys

import torch
from accelerate import Accelerator

from batchwire import RemoteLoader

accelerator, loader = Accelerator(cpu=True), RemoteLoader(sys.argv[1], "held_out")
optimizer = torch.optim.SGD(torch.nn.Linear(3, 3).parameters())
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30 * len(loader), 60 * len(loader)])
optimizer, scheduler, loader = accelerator.prepare(optimizer, scheduler, loader)
for _ in loader:
    optimizer.step()
    scheduler.step()
