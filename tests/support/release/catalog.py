"""What the servers of every version are given to serve: the modules and TOML files in `served/`, and data files."""

import gzip
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

SERVED = Path(__file__).with_name("served")


def read_toml(path):
    return tomllib.loads(path.read_text("utf-8"))


PYTHON_DATASETS = [
    *["tokens", "left_padded", "table", "augmented", "worker_seeded", "reseeded", "many_at_once", "by_epoch"],
    *["random_collate", "never_repeats", "list_keys", "unbatched", "ragged", "nested", "dtypes", "encodings"],
    *["mappings", "dirty", "dirty_at_once", "broken", "unsendable", "rows", "mixed", "mixed_rows"],
    "records",
]
CORRECTED = ["owned", "kept_seed", "inner_epochs"]  # The release's batches of these were wrong.
DATASETS = [*PYTHON_DATASETS, *read_toml(SERVED / "dataset_keys.toml")["datasets"], "large"]
REPEATABLE = [name for name in DATASETS if name != "never_repeats"]

_WORDS = ["[PAD]", "[UNK]", "the", "pan", "lid", "works", "broke", "well", "again", "café"]


def targets(folder):
    """The arguments that serve `DATASETS` and a few more from a folder that `write` has filled."""
    python = [f"python_datasets.py:{name}" for name in (*PYTHON_DATASETS, *CORRECTED)]
    files = [*python, "dataset_keys.toml", "large.py:large", "large.py:long", "origin.py:origin"]
    return [*(folder / file for file in files), "demo=batchwire_server.pipeline.demo:train"]


def write(folder):
    """Fills a folder, and returns it."""
    shutil.copytree(SERVED, folder, dirs_exist_ok=True)
    _write_tables(folder)
    write_photos(folder / "photos")
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(_WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_certificate(folder, authority):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")


def write_photos(folder):
    for number in range(9):
        path = folder / ("apple", "pear", "plum")[number % 3] / f"{number}.{('png', 'jpg')[number % 2]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(48, 64, 3), dtype=np.uint8)).save(path)


def _write_tables(folder):
    rows = [
        {
            "title": _WORDS[2 + number % 8],
            "body": " ".join(_WORDS[2 + (number + place * place) % 8] for place in range(2 + number % 9)),
            "ids": list(range(number, 2 * number + 1)),
            "verdict": ("good", "bad", "good")[number % 3],
            "stars": number / 4,
        }
        for number in range(14)
    ]
    lines = ["body,verdict", *(f"{row['body']},{row['verdict']}" for row in rows)]
    (folder / "reviews.csv").write_text("\n".join(lines), "utf-8")
    (folder / "reviews.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    pq.write_table(pa.Table.from_pylist(rows), folder / "reviews.parquet")
    (folder / "labels.txt").write_text("good\nunsure\nbad\n")
    measures = [f'{number},5;{"viel" if number == 4 else number};{"AB"[number % 2]}"' for number in range(11)]
    (folder / "measures.dat").write_text("\n".join(["Messung 1", "größe;gewicht;art", *measures]), "cp1252")
