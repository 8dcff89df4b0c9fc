"""Finds names in social media posts, with a label for each word and batches cut by a token budget.

    batchwire serve wnut17.toml
    python wnut17.py

With no --tokenizer the tokens are bytes. That suits a small model here, since most names in dev are new to it.

Data: WNUT 2017 Emerging Entities, by Derczynski, Nichols, van Erp and Limsopatham, CC BY 4.0.
"""

import sys

import torch
from torch import nn

from batchwire import RemoteLoader

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
device = "cuda" if torch.cuda.is_available() else "cpu"
train = RemoteLoader(url, "train", max_tokens=2048, shuffle=True, device=device)
dev = RemoteLoader(url, "dev", max_tokens=8192, device=device)


class Tagger(nn.Module):
    def __init__(self, tags):
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.read = nn.Sequential(
            nn.Conv1d(32, 48, 5, padding="same"),
            nn.ReLU(),
            nn.Conv1d(48, 48, 5, padding="same", dilation=3),
            nn.ReLU(),
            nn.Conv1d(48, tags, 1),
        )

    def forward(self, input_ids, attention_mask):
        return self.read((self.embed(input_ids) * attention_mask.unsqueeze(-1)).transpose(1, 2))


torch.manual_seed(0)
model = Tagger(len(train.label_names)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
outside = train.label_names.index("O")
weights = torch.ones(len(train.label_names), device=device)
weights[outside] = 0.3  # Only one word in twenty is part of a name.
for _ in range(3):
    for batch in train:
        # A word's label is on its first token. The rest, and the padding, are -100, which the loss ignores.
        loss = nn.functional.cross_entropy(model(batch["input_ids"], batch["attention_mask"]), batch["labels"], weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

found, names = [], []
with torch.no_grad():
    for batch in dev:
        words = batch["labels"] != -100
        found.append(model(batch["input_ids"], batch["attention_mask"]).softmax(1)[:, outside][words] < 0.5)
        names.append(batch["labels"][words] != outside)
found, names = torch.cat(found), torch.cat(names)
print(f"dev F1 for words in names: {2 * (found & names).sum() / (found.sum() + names.sum()):.3f}")
print(f"by calling every word a name: {2 * names.sum() / (len(names) + names.sum()):.3f}")
train.close()
dev.close()
