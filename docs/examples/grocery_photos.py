"""Tells six kinds of fruit and vegetable apart, from a folder of photos for each.

    batchwire serve grocery_photos.toml
    python grocery_photos.py

Data: 60 photos of the Grocery Store Dataset, by Marcus Klasson and co-authors (2019), MIT licence.
"""

import sys

import torch
from torch import nn
from torch.utils.data import SubsetRandomSampler

from batchwire import RemoteLoader

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
device = "cuda" if torch.cuda.is_available() else "cpu"
# Photos are numbered class by class, and each class has ten. Its last three are held out.
seen = SubsetRandomSampler([index for index in range(60) if index % 10 < 7])
unseen = SubsetRandomSampler([index for index in range(60) if index % 10 >= 7])
train = RemoteLoader(url, "augmented", batch_size=14, sampler=seen, device=device)
test = RemoteLoader(url, "plain", batch_size=18, sampler=unseen, device=device)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, stride=2),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, len(train.label_names)),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(20):
    for batch in train:
        # Pixels travel as uint8, and become floats only here.
        loss = nn.functional.cross_entropy(model(batch["pixel_values"] / 255), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

model.eval()
with torch.no_grad():
    right = torch.cat([model(batch["pixel_values"] / 255).argmax(-1) == batch["labels"] for batch in test])
print(f"held-out accuracy: {right.float().mean():.3f}")
print(f"by chance: {1 / len(train.label_names):.3f}")
train.close()
test.close()
