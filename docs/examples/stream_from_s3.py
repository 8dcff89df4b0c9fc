"""Trains a small language model over bytes, on Parquet shards that the server streams from an S3 bucket.

    python upload_shards.py s3://corpus/python
    batchwire serve 's3://corpus/python/*.parquet' --stream --text text --pack 64
    python stream_from_s3.py

The first two need the store's address and keys, as docs/object-stores.md says. The trainer needs neither.
"""

import sys

import torch
from torch import nn

from batchwire import RemoteLoader

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
device = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, 256)

    def forward(self, input_ids, labels):
        logits = self.predict(self.recur(self.embed(input_ids[:, :-1]))[0])
        # The labels are -100 on padding and where a document begins.
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


torch.manual_seed(0)
model = Model().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

# Each loop is 20 steps long, and goes on where the last one ended, so the size of the corpus does not matter.
with RemoteLoader(url, "python", batch_size=16, shuffle=True, steps_per_epoch=20, device=device) as loader:
    for _ in range(3):
        total = 0.0
        for batch in loader:
            loss = model(batch["input_ids"], batch["labels"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"loss over {len(loader)} steps: {total / len(loader):.3f}")
