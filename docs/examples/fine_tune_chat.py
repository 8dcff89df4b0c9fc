"""Fine-tunes a small chat model to answer as the keeper of a lighthouse. Needs transformers.

    batchwire serve lighthouse.jsonl --messages messages --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    python fine_tune_chat.py

The arguments are the server's URL, the model whose tokenizer is served, and the learning rate.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchwire import RemoteLoader

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rate = float(sys.argv[3]) if len(sys.argv) > 3 else 2e-4
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)

with RemoteLoader(url, "lighthouse", max_tokens=256, shuffle=True, device=device) as loader:
    for epoch in range(4):
        losses = []
        for batch in loader:
            # The labels are -100 outside the assistant's turns, so only those are learnt.
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss: {sum(losses) / len(losses):.3f}")

tokenizer = AutoTokenizer.from_pretrained(name)
question = [{"role": "user", "content": "What do you do for a living?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(device)
answer = model.eval().generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
print(f"answer: {tokenizer.decode(answer)!a}")
