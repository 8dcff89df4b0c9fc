"""The gathered path must give the very bytes of the plain one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from batchwire_server import PadCollate, Pipeline, SimpleDataset, pad_collate
from batchwire_server.ipc.jobs import MakeBatches
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.plan import Draws
from batchwire_server.sources.tables.cache import Column
from batchwire_server.sources.tables.dataset import CachedDataset
from batchwire_server.worker.batches import flat_batches, make_batches

ENCODINGS = st.sampled_from([(), ("mask",), ("narrow",), ("mask", "narrow")])
CHANCE = st.integers(0, 2**32).map(np.random.default_rng)
LONGEST = st.sampled_from([0, 1, 4, 5, 60])


def frames(pipeline, flat, batches, encodings, max_bytes):
    output = Inline()
    while batches:
        job = MakeBatches(dataset="data", seed=0, epoch=0, batches=batches, encodings=encodings)
        made = make_batches(Fetcher("data", pipeline), flat, job, output.write, max_bytes)
        if made.error:
            return output.data, repr(made.error)
        batches = batches[made.count :]
    return output.data, None


def assert_paths_agree(pipeline, chance, encodings, max_bytes=2**30):
    flat = flat_batches(pipeline)
    assert flat is not None
    batches = [
        Draws(step, 0, step, chance.integers(len(pipeline.dataset), size=rows).tolist(), step % 2)
        for step, rows in enumerate([1, 3, 32, 150])
    ]
    gathered, plain = (frames(pipeline, one, batches, encodings, max_bytes) for one in (flat, None))
    assert gathered == plain
    return plain[1]


@settings(max_examples=150)
@given(
    CHANCE,
    ENCODINGS,
    LONGEST,
    st.sampled_from([(0, 2), (0, 200), (0, 30_000), (0, 70_000), (-100, 5), (0, 2**40)]),
    st.sampled_from([np.ndarray.tolist, np.asarray, torch.from_numpy]),
)
def test_pairs(chance, encodings, longest, bounds, form):
    lengths = chance.integers(longest + 1, size=chance.integers(1, 50))
    samples = [(form(chance.integers(*bounds, length)), int(chance.integers(*bounds))) for length in lengths]
    assert assert_paths_agree(Pipeline(SimpleDataset(samples), collate_fn=pad_collate), chance, encodings) is None


@settings(max_examples=150)
@given(
    CHANCE,
    ENCODINGS,
    LONGEST,
    st.sampled_from(["uint8", "uint16", "int32"]),
    st.sampled_from([0, 1, 256, 50_256, 250_001]),
    st.sets(st.sampled_from(["token_type_ids", "b_input_ids", "features"])),
    st.sampled_from(["class", "float", "tokens"]),
)
def test_stored_columns(chance, encodings, longest, dtype, pad_value, extras, labels):
    rows = int(chance.integers(1, 50))

    def ragged(low, high, dtype):
        offsets = np.concatenate([[0], chance.integers(longest + 1, size=rows).cumsum()])
        return Column(chance.integers(low, high, offsets[-1]).astype(dtype), offsets)

    kinds = {
        "token_type_ids": lambda: ragged(0, 2, "uint8"),
        "b_input_ids": lambda: ragged(0, 100, dtype),
        "features": lambda: Column(chance.random((rows, 3), np.float32)),
        "class": lambda: Column(chance.integers(300, size=rows)),
        "float": lambda: Column(chance.random(rows, np.float32)),
        "tokens": lambda: ragged(-100, 9, "int32"),
    }
    columns = {"input_ids": ragged(0, np.iinfo(dtype).max, dtype)}
    columns |= {name: kinds[name]() for name in sorted(extras)} | {"labels": kinds[labels]()}
    collate = PadCollate(pad_value=pad_value, stack=extras & {"features"})
    assert assert_paths_agree(Pipeline(CachedDataset(rows, columns), collate_fn=collate), chance, encodings) is None


def test_the_limit_on_a_batch_holds():
    pipeline = Pipeline(SimpleDataset([([1] * 50, 0)]), collate_fn=pad_collate)
    assert "max_batch_mb" in assert_paths_agree(pipeline, np.random.default_rng(0), ("mask", "narrow"), 10_000)


class Mine(SimpleDataset):
    pass


PAIRS = [([1, 2], 0)]
STORED = CachedDataset(1, {"input_ids": Column(np.array([1, 2]), np.array([0, 2]))})


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(Mine(PAIRS), collate_fn=pad_collate),
        Pipeline(SimpleDataset(PAIRS), collate_fn=pad_collate, reseed=print),
        Pipeline(DataLoader(SimpleDataset(PAIRS), collate_fn=pad_collate, worker_init_fn=print)),
        Pipeline(SimpleDataset([*PAIRS, None]), collate_fn=pad_collate),
        Pipeline(SimpleDataset([*PAIRS, ([0.5], 0)]), collate_fn=pad_collate),
        Pipeline(SimpleDataset([*PAIRS, ([1], "cat")]), collate_fn=pad_collate),
        Pipeline(STORED, collate_fn=PadCollate(side="left")),
        Pipeline(STORED, collate_fn=PadCollate(multiple=8)),
        Pipeline(STORED, collate_fn=PadCollate(stack=["input_ids"])),
    ],
)
def test_anything_else_takes_the_plain_path(pipeline):
    assert flat_batches(pipeline) is None
