"""The gathered path must give the very bytes of the plain one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.codec.expansion import Compact, expand
from batchwire_server import PadCollate, Pipeline, SimpleDataset, pad_collate
from batchwire_server.collate.flat import from_columns
from batchwire_server.ipc.jobs import MakeBatches
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.plan import Draws
from batchwire_server.sources.tables.cache import Column
from batchwire_server.sources.tables.dataset import CachedDataset
from batchwire_server.worker.batches import flat_batches, make_batches
from tests.support import assert_same
from tests.support.apps.pixels import normalised
from tests.support.codec import built, messages_in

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


def assert_bundles_agree(pipeline, flat, batches, max_bytes):
    """They give the very batches, on the host and by the operations that follow a copy to a device."""
    (bundled, error), (plain, expected) = (
        frames(pipeline, *way, max_bytes) for way in [(flat, batches, ("bundles", "ragged")), (None, batches, ())]
    )
    assert error == expected
    messages = messages_in(bundled)
    for got, single in zip(messages, messages_in(plain), strict=True):
        assert got[:5] == single[:5]
        assert_same(built(got), built(single))
        arrays = [expand(*one) if type(one) is Compact else one for one in decode_arrays(got, expand=False)]
        assert_same(build_batch(got, arrays), built(single))
    return messages


@pytest.mark.parametrize(("pad", "dtype"), [(0, "uint16"), (50_256, "uint16"), (250_001, "uint8"), (1, "int32")])
def test_much_padded_rows_are_sent_without_their_padding(pad, dtype):
    chance = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.minimum(chance.exponential(60, 500), 400).astype(np.int64).cumsum()])
    ids, tags = (chance.integers(np.iinfo(dtype).max, size=offsets[-1]).astype(dtype) for _ in range(2))
    stored = {"input_ids": (ids, offsets), "labels": (tags, offsets), "weight": (chance.random(500, "f4"), None)}
    samples = [
        {
            name: values[row] if ends is None else values[ends[row] : ends[row + 1]].astype(np.int64)
            for name, (values, ends) in stored.items()
        }
        for row in range(500)
    ]
    collate = PadCollate(pad_value=pad)
    batches = [Draws(step, 0, step, chance.integers(500, size=32 - step % 3).tolist(), 0) for step in range(60)]
    messages = assert_bundles_agree(
        Pipeline(samples, collate_fn=collate), from_columns(stored, collate), batches, 2**30
    )
    assert [spec[3] for spec in messages[0].arrays] == [
        f"ragged-{dtype}-pad{pad}",
        "ones-first",
        f"ragged-{dtype}-pad-100",
        "raw",
    ]


def test_stored_floats_get_a_palette_as_collated_ones_do():
    images = normalised(8, 3, 64, 64).numpy()
    pipeline = Pipeline([{"image": one} for one in images], collate_fn=PadCollate(stack={"image"}))
    job = MakeBatches(dataset="data", seed=0, epoch=0, batches=[Draws(0, 0, 8, [*range(8)], 0)], palette=True)
    for flat in (from_columns({"image": (images, None)}, pipeline.collate_fn), None):
        make_batches(Fetcher("data", pipeline), flat, job, (output := Inline()).write, 2**30)
        (message,) = messages_in(output.data)
        assert message.size < images.nbytes / 3
        assert_same(built(message), {"image": torch.from_numpy(images)})


def assert_paths_agree(pipeline, chance, encodings, max_bytes=2**30):
    flat = flat_batches(pipeline)
    assert flat is not None
    batches = [
        Draws(step, 0, step, chance.integers(len(pipeline.dataset), size=rows).tolist(), step % 2)
        for step, rows in enumerate([1, 3, 32, 150])
    ]
    gathered, plain = (frames(pipeline, one, batches, encodings, max_bytes) for one in (flat, None))
    assert gathered == plain
    small = [Draws(step, 0, step, draws.indices[:40], 0) for step, draws in enumerate(batches[::-1])]
    assert_bundles_agree(pipeline, flat, small, max_bytes)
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
