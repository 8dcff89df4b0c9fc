"""Classifies banking questions into 77 intents, from two CSV files.

    batchwire serve data/banking77/train.csv data/banking77/test.csv \
        --text text --label category --tokenizer distilbert/distilbert-base-uncased
    python banking77.py

Data: BANKING77, by Casanueva, Temcinas, Gerz, Henderson and Vulic of PolyAI (2020), CC BY 4.0.
"""

import sys

import torch
from torch import nn

from batchwire import RemoteLoader

VOCABULARY = 30_522

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
device = "cuda" if torch.cuda.is_available() else "cpu"
train = RemoteLoader(url, "train", batch_size=64, shuffle=True, bucket=True, device=device)
test = RemoteLoader(url, "test", batch_size=256, device=device)
assert test.label_names == train.label_names, "A test file that lacks a class needs --labels-from."


class MeanOfWords(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 64)
        self.classify = nn.Linear(64, classes)
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask.unsqueeze(-1)
        return self.classify((self.embed(input_ids) * mask).sum(1) / mask.sum(1))


torch.manual_seed(0)
model = MeanOfWords(len(train.label_names)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)
for _ in range(3):
    for batch in train:
        loss = nn.functional.cross_entropy(model(batch["input_ids"], batch["attention_mask"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

with torch.no_grad():
    right = torch.cat([model(b["input_ids"], b["attention_mask"]).argmax(-1) == b["labels"] for b in test])
print(f"test accuracy: {right.float().mean():.3f}")
print(f"by chance: {1 / len(train.label_names):.3f}")
train.close()
test.close()
