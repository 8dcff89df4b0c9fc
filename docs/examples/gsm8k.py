"""Trains a tiny Llama on maths problems that are packed into rows of 1,024 bytes. Needs transformers.

    batchwire serve gsm8k=data/gsm8k/test.jsonl --text question --text answer --pack 1024
    python gsm8k.py

Data: the test set of GSM8K, written for OpenAI (2021), MIT licence.
"""

import sys
from itertools import islice

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from batchwire import RemoteLoader

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=48, intermediate_size=96, num_hidden_layers=1, num_attention_heads=1)
model = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

with RemoteLoader(url, "gsm8k", batch_size=1, shuffle=True, device=device) as loader:
    batches = iter(loader)
    held_out = list(islice(batches, 20))
    for batch in islice(batches, 150):
        # The batch brings the labels, and the boundaries that keep a row's problems from attending to each other.
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    batches.close()

with torch.no_grad():
    print(f"held-out loss: {torch.stack([model(**batch).loss for batch in held_out]).mean():.3f}")
counts = torch.cat([batch["labels"][batch["labels"] != -100] for batch in held_out]).bincount()
print(f"by byte frequencies alone: {torch.special.entr(counts / counts.sum()).sum():.3f}")
