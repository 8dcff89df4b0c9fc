"""Models from transformers keep the documents of a packed row apart."""

from itertools import pairwise

import pytest
import torch

from batchwire_server import Pipeline, packed


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_document_gets_the_logits_and_loss_that_it_gets_alone(kind, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, bos_token_id=1, eos_token_id=1, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    documents = [torch.randint(1, 50, (length,)) for length in (7, 3, 5, 4, 2, 9)]
    pipeline = packed(Pipeline(documents), 16)
    batch = pipeline.collate_fn(list(pipeline.dataset))
    output = model(**batch)

    losses = []
    for start, end in pairwise(batch["cu_seq_lens_q"].tolist()):
        ids = batch["input_ids"].flatten()[start:end]
        if ids.any():
            alone = model(input_ids=ids[None], labels=ids[None])
            torch.testing.assert_close(output.logits.flatten(0, 1)[start:end], alone.logits[0], atol=1e-4, rtol=1e-4)
            losses += [alone.loss] * (len(ids) - 1)
    assert len(losses) == 24
    torch.testing.assert_close(output.loss, torch.stack(losses).mean(), atol=1e-4, rtol=1e-4)
