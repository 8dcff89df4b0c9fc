"""Writing data files and a tokenizer, and loading them with no server."""

import json
from contextlib import chdir

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from batchwire_server.config.targets import parse_targets
from batchwire_server.sources.registry import DatasetConfig, load_source
from batchwire_server.worker.targets import load_targets

VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "new", "york", "##er", "is", "big", "a", "</s>"]


def write(folder, name, content):
    """`content` is bytes, text, or a list of records to save as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(folder, name, content=None, **options):
    if content is not None:
        write(folder, name, content)
    return load_source(DatasetConfig(source=str(folder / name), **options), folder / "cache")


def serve(folder, *arguments, **options):
    """The pipelines of `batchwire serve` in `folder`, by name."""
    with chdir(folder):
        return load_targets(parse_targets(arguments, options)[0], folder / "cache")


def samples(pipeline):
    return pipeline.dataset.__getitems__(range(len(pipeline.dataset)))


def batch(pipeline):
    """The whole dataset as one batch of plain lists."""
    return {
        key: value.tolist() for key, value in pipeline.collate_fn(samples(pipeline)).items() if torch.is_tensor(value)
    }


def texts(pipeline):
    return [bytes(sample["input_ids"].tolist()).decode() for sample in samples(pipeline)]


def names(pipeline):
    return [pipeline.label_names[label] for label in pipeline.labels]


def word_piece(folder):
    """Saves a tokenizer in BERT's style, with padding and truncation left on as they are in many saved ones."""
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=9, pad_id=3)
    return str(write(folder, "tokenizer/tokenizer.json", tokenizer.to_str()).parent)
