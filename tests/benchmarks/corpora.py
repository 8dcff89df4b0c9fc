"""Seeded shards for the benchmarks of streams: Parquet files of text, and tar files of JPEG images."""

import functools
import io
import os
import re
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tokenizers import Tokenizer

from tests.benchmarks.processes import scratch
from tests.benchmarks.results import Skipped

GPT2 = "openai-community/gpt2"
END_OF_TEXT = 50256
ROW, ROWS = 2048, 8  # Tokens in a row, and rows in a batch.
TEXT_WINDOW, IMAGE_WINDOW = 64 * 2**20, 128 * 2**20  # The defaults of shuffle_mb.
RESIZE, CROP, IMAGES = 256, 224, 64

_GROUPS = 4  # Row groups in a shard.
_RARE_SHARE = 0.03  # Of words. They are coined from pieces, so the tokenizer's word cache never holds them.
_PHOTOS = 64


def gpt2():
    """A new tokenizer, from a file that is downloaded once."""
    if not (path := scratch() / "gpt2.json").exists():
        try:
            Tokenizer.from_pretrained(GPT2).save(str(path))
        except Exception as error:
            raise Skipped(f"cannot download {GPT2}: {error}") from None
    return Tokenizer.from_file(str(path))


@functools.cache
def _vocabulary():
    """Whole words and word endings. GPT-2 numbers them roughly from the commonest down."""
    tokens = sorted((ids := gpt2().get_vocab()), key=ids.get)
    words = [f" {token[1:]}" for token in tokens if re.fullmatch("Ġ[A-Za-z]{2,}", token)]
    return np.array(words, object), np.array([token for token in tokens if re.fullmatch("[a-z]{2,4}", token)], object)


def documents(size, seed):
    """About `size` bytes of sentences whose words follow Zipf's law, in documents of 3 KB on average."""
    draw, (common, endings) = np.random.default_rng(seed), _vocabulary()
    count = int(size / 5.1)
    odds = (np.arange(len(common)) + 2.7) ** -1.15
    words = draw.choice(common, count, p=odds / odds.sum())
    rare = np.flatnonzero(draw.random(count) < _RARE_SHARE)
    words[rare] = draw.choice(common, len(rare)) + draw.choice(endings, len(rare))
    marked = np.flatnonzero(draw.random(count) < 0.12)
    words[marked] += draw.choice(np.array([",", ".", ".\n"], object), len(marked), p=[0.5, 0.4, 0.1])
    ends = np.clip(draw.lognormal(5.7, 1, count // 100 + 1), 20, 20_000).astype(np.int64).cumsum()
    return ["".join(part).strip() for part in np.split(words, ends[ends < count - 20])]


def write_parquet(path, columns, groups=_GROUPS):
    table = pa.table(columns)
    pq.write_table(table, path, row_group_size=-(-len(table) // groups))


def made(name):
    """A new folder in this run's temporary one."""
    (folder := scratch() / name).mkdir()
    return folder


@functools.cache
def text_shards(count, megabytes):
    """A folder of Parquet files, each with that much text of its own."""
    folder = made(f"text-{count}-{megabytes}")
    for number in range(count):
        write_parquet(folder / f"{number:05}.parquet", {"text": documents(megabytes * 2**20, [count, number])})
    return folder


def shard_files(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in (".parquet", ".tar", ".jsonl"))


def stored_bytes(folder):
    return sum(path.stat().st_size for path in shard_files(folder))


@functools.cache
def linked(folder, copies):
    """A folder with that many hard links to each shard."""
    links = made(f"{folder.name}-times-{copies}")
    for copy in range(copies):
        for path in shard_files(folder):
            os.link(path, links / f"{copy:04}-{path.name}")
    return links


def documents_in_window(folder):
    """What a peer's shuffle buffer must hold to match batchwire's default."""
    count = sum(pq.read_metadata(path).num_rows for path in shard_files(folder))
    return min(count, count * TEXT_WINDOW // stored_bytes(folder))


@functools.cache
def photo(number):
    """A 500 x 375 JPEG of about 100 KB, as ImageNet's are: noise at several scales."""
    if number >= _PHOTOS:
        return photo(number % _PHOTOS)
    draw, pixels = np.random.default_rng(number), np.zeros((375, 500, 3))
    for step, weight in ((64, 0.4), (16, 0.25), (4, 0.15), (1, 0.2)):
        noise = Image.fromarray(draw.integers(0, 256, (375 // step, 500 // step, 3), np.uint8))
        pixels += weight * np.asarray(noise.resize((500, 375), Image.Resampling.BICUBIC))
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=93)
    return file.getvalue()


@functools.cache
def tar_shards(count, samples):
    """A folder of WebDataset shards with that many samples each. A sample's class is its number."""
    folder = made(f"tar-{count}-{samples}")
    for shard in range(count):
        with tarfile.open(folder / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(shard * samples, (shard + 1) * samples):
                for ending, content in (("cls", str(number).encode()), ("jpg", photo(number))):
                    member = tarfile.TarInfo(f"{number:07}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return folder


def decoded(jpeg):
    """The central crop of the resized image, channels first. As in batchwire, only what the crop keeps is scaled."""
    with Image.open(io.BytesIO(jpeg)) as image:
        box = [0.0] * 4
        for axis, side in enumerate(image.size):
            resized = side * RESIZE // min(image.size)
            start = round((resized - CROP) / 2)
            box[axis::2] = start * side / resized, (start + CROP) * side / resized
        return np.asarray(image.resize((CROP, CROP), Image.Resampling.BILINEAR, box)).transpose(2, 0, 1).copy()
