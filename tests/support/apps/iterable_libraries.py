"""Other libraries' iterable datasets, over the files that `write` puts in the folder STREAMS."""

import os
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from batchwire_server import Pipeline

SHARDS, ROWS = 4, 30


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import soundfile
    import webdataset as wds
    from lhotse import CutSet, Recording

    for shard in range(SHARDS):
        ids = range(100 * shard, 100 * shard + ROWS + shard)
        columns = {"id": ids, "text": [f"row {one}" for one in ids], "input_ids": [[7] * (1 + one % 3) for one in ids]}
        pq.write_table(pa.table({name: list(one) for name, one in columns.items()}), folder / f"{shard}.parquet")
        with open(folder / f"{shard}.tar", "wb") as file, wds.TarWriter(file) as tar:
            for one in ids:
                tar.write({"__key__": str(one), "cls": one, "png": np.full((4, 4, 3), one % 256, np.uint8)})
    for number in range(24):
        soundfile.write(folder / f"{number}.wav", np.full(800 + 80 * number, number / 100), 8000)
    cuts = (Recording.from_file(folder / f"{number}.wav").to_cut() for number in range(24))
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")


def _files(ending, shards=range(SHARDS)):
    return [str(Path(os.environ["STREAMS"], f"{shard}.{ending}")) for shard in shards]


def bare(shards=range(SHARDS)):
    from datasets import IterableDataset, config

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or each shuffled pass ends with five seconds of it.
    return IterableDataset.from_parquet(_files("parquet", shards))


def shuffled(workers=2):
    rows = bare().filter(lambda row: row["id"] % 5).shuffle(seed=1, buffer_size=16).remove_columns("input_ids")
    return DataLoader(rows, batch_size=4, num_workers=workers)


def inline():
    return shuffled(workers=0)


def interleaved():
    from datasets import interleave_datasets

    rows = interleave_datasets([bare([0, 1]), bare([2, 3])], [0.7, 0.3], seed=2).select_columns(["id", "text"])
    return DataLoader(rows.with_format("torch"), batch_size=4, num_workers=2)


def _web(**options):
    import webdataset as wds

    return wds.WebDataset(_files("tar"), **{"shardshuffle": False, **options})


def tars():
    samples = _web().shuffle(8, seed=3).decode("torchrgb8").to_tuple("png", "cls")
    return DataLoader(samples, batch_size=4, num_workers=2)


def counting():
    return DataLoader(_web(shardshuffle=4, detshuffle=True, seed=5).decode().to_tuple("cls"), batch_size=4)


def web_loader():
    import webdataset as wds

    return wds.WebLoader(_web().decode("rgb8").to_tuple("png", "cls").batched(4), batch_size=None, num_workers=2)


def rebatched():
    return web_loader().unbatched().shuffle(8, seed=1).batched(5)


def clocked():
    return DataLoader(_web().shuffle(20).decode().to_tuple("cls"), batch_size=4, num_workers=2)


class Speech:
    def __getitem__(self, cuts):
        from lhotse.dataset.collation import collate_audio

        audio, lengths = collate_audio(cuts)
        return {"audio": audio, "lengths": lengths, "ids": [cut.id for cut in cuts]}


def _speech(sampler, **options):
    import lhotse.dataset

    cuts = lhotse.CutSet.from_jsonl_lazy(Path(os.environ["STREAMS"], "cuts.jsonl"))
    sampler = getattr(lhotse.dataset, sampler)(cuts, max_duration=0.7, shuffle=True, **options)
    return DataLoader(Speech(), sampler=sampler, batch_size=None, num_workers=2)


def speech():
    return _speech("DynamicCutSampler")


def bucketed():
    return _speech("DynamicBucketingSampler", num_buckets=2)


def one_rank():
    return Pipeline(_speech("DynamicCutSampler", world_size=2, rank=1))
