"""The collators of transformers, on rows of a Hugging Face dataset."""

import random

import datasets
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, PreTrainedTokenizerFast

from tests.support.libraries import SAMPLES

WORDS = [f"word{number}" for number in range(50)]


def _tokenizer():
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*special.values(), *WORDS])}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def _texts(shortest):
    own = random.Random(shortest)
    return [" ".join(own.choices(WORDS, k=own.randint(shortest, 2 * shortest))) for _ in range(SAMPLES)]


def _masked(**options):
    tokenizer = _tokenizer()
    rows = datasets.Dataset.from_dict(dict(tokenizer(_texts(30), return_special_tokens_mask=True)))
    return DataLoader(rows, 4, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, **options))


def masked_words():
    return _masked()


def masked_words_seeded():
    """This collator makes its generator at its first call in each process."""
    return _masked(seed=42)


def translation():
    tokenizer = _tokenizer()
    rows = datasets.Dataset.from_dict(dict(tokenizer(_texts(10), text_target=_texts(4))))
    return DataLoader(rows, batch_size=4, collate_fn=DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8))
