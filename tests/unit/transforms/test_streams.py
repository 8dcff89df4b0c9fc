"""Packing and mixing of datasets that have no index."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from batchwire.errors import DataError, SettingsError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.epochs import find_targets
from batchwire_server.pipeline.streams.sharded import Record, Sharded
from batchwire_server.sampling.streams.facts import Shard
from batchwire_server.transforms.mix import mix
from batchwire_server.transforms.pack import packed
from batchwire_server.transforms.packed_streams import PackedIterable


class Listed(Sharded):
    def __init__(self, samples):
        self.samples, self.shards = samples, [Shard("only", len(samples), True)]

    def read(self, shard, start, stop):
        return (Record(pickle.dumps(sample)) for sample in self.samples[start:stop])


class Lanes(IterableDataset):
    def __init__(self, samples):
        self.samples, self.first, self.step = samples, 0, 1

    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        assert get_worker_info() is None or get_worker_info().dataset is self
        yield from self.samples[self.first :: self.step]


def take_share(worker):
    info = get_worker_info()
    info.dataset.first, info.dataset.step = worker, info.num_workers


def as_lists(rows):
    return sorted([row[name].tolist() for name in ("input_ids", "position_ids", "labels")] for row in rows)


def prepared(dataset):
    return dataset.prepare([record.data for record in dataset.read(0, 0, dataset.shards[0].size)])


@st.composite
def documents(draw):
    ids = draw(st.lists(st.integers(0, draw(st.sampled_from([9, 2**16, 2**40]))), max_size=40))
    of_each = {"min_size": len(ids), "max_size": len(ids)}
    more = draw(
        st.just({})
        | st.fixed_dictionaries({"completion_mask": st.lists(st.integers(0, 1), **of_each)})
        | st.fixed_dictionaries({"labels": st.lists(st.sampled_from([-100, 3, 70_000]), **of_each)})
    )
    return {"input_ids": ids, **more}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(documents(), max_size=12), st.integers(8, 24), st.sampled_from([None, 7]))
def test_a_group_has_the_rows_of_the_same_documents_packed_whole(samples, row_length, separator):
    samples, options = [*samples, {"input_ids": [1, 2]}], {"pad_value": 5, "separator": separator}
    whole = packed(samples, row_length, **options).dataset
    due = as_lists(whole[row] for row in range(len(whole)))
    sharded = packed(Listed(samples), row_length, **options).dataset
    assert as_lists(map(sharded.load, prepared(sharded))) == due
    assert as_lists(PackedIterable(Pipeline(Lanes(samples)), sharded.packer)) == due


@pytest.mark.parametrize("kind", [Listed, Lanes])
@pytest.mark.parametrize("mean", [12, 150])
def test_groups_lose_no_token_and_waste_little(kind, mean):
    lengths = 1 + np.random.default_rng(0).geometric(1 / mean, 160_000 // mean)
    samples = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    ids = np.stack([row["input_ids"] for row in packed(kind(samples), 256).dataset])
    assert np.array_equal(np.sort(ids[ids > 0]), np.arange(1, lengths.sum() + 1))
    assert (ids == 0).mean() < 0.02


def test_a_row_takes_about_two_bytes_a_token():
    (row,) = prepared(packed(Listed([list(range(1000)), list(range(1000))]), 2048).dataset)
    assert len(row) < 4100


def test_the_options_are_in_the_recipe():
    options = [(8, {}), (9, {}), (8, {"pad_value": 1}), (8, {"separator": 0})]
    assert len({packed(Listed([[1]]), length, **more).dataset.recipe for length, more in options}) == 4


def fragile(text):
    return None if text == "none" else [int(text), int(text)]


def test_a_bad_document_is_a_bad_record_and_the_transform_runs_once():
    result = packed(Pipeline(Listed(["1", "x", "none", "2"]), transform=fragile, on_error="skip"), 4)
    raised, none, row = prepared(result.dataset)
    assert ("ValueError" in raised.message, "fragile" in raised.message, "None" in none.message) == (True, True, True)
    assert (result.dataset.load(row)["input_ids"].tolist(), result.transform) == ([1, 1, 2, 2], None)


def test_the_bad_documents_of_a_lanes_group_take_one_place_and_raise_in_the_transform():
    result = packed(Pipeline(Lanes([*["1"] * 8, "x", "none", "2"]), transform=fragile), 18)
    bad, row = result.dataset
    with pytest.raises(DataError, match=r"2 documents are bad.*ValueError"):
        result.transform(bad)
    assert Counter(result.transform(row)["input_ids"].tolist()) == {1: 16, 2: 2}


def test_a_packed_loader_keeps_its_lanes_and_hooks():
    inner = Lanes([[number] * 3 for number in range(1, 9)])
    loader = DataLoader(inner, batch_size=5, num_workers=2, worker_init_fn=take_share)
    source = Pipeline(loader, exact=False)
    result = packed(source, 6)
    assert (result.defaults.workers, result.exact, result.defaults.batch_size) == (2, False, 5)
    assert result.defaults.init_hooks == ((take_share, inner),)
    mixed = mix({"a": result}, {"a": 1})
    assert (mixed.defaults.init_hooks, mixed.dataset.parts["a"].defaults) == ((), result.defaults)
    assert list(find_targets({"dataset": result.dataset}).values()) == [inner]
    assert len(list(DataLoader(result.dataset, batch_size=None, num_workers=1))) == 4


def mask_the_prompt(batch):
    ids = np.array([sample["input_ids"] for sample in batch])
    return {"input_ids": ids, "labels": np.where(np.arange(ids.shape[1]) < 3, -100, ids)}


@pytest.mark.parametrize("kind", [Listed, Lanes])
def test_packing_refuses_of_a_stream_what_it_refuses_of_a_list(kind):
    with pytest.raises(SettingsError, match="mask_the_prompt leaves tokens"):
        packed(Pipeline(kind([{"input_ids": [1, 2, 3, 4, 5]}]), collate_fn=mask_the_prompt), 8)
    with pytest.raises(SettingsError, match="needs input_ids"):
        packed(kind([{"text": "a"}]), 8)
    with pytest.raises(SettingsError, match="Pack each part"):
        packed(mix({"a": kind([[1]])}, {"a": 1}), 8)


def test_a_dataset_that_can_be_read_only_once_loses_nothing_to_the_checks():
    class Once(IterableDataset):
        def __init__(self):
            self.samples = ([number] * 2 for number in (1, 2))

        def __iter__(self):
            return self.samples

    (row,) = packed(Once(), 4).dataset
    assert row["input_ids"].tolist() == [1, 1, 2, 2]


def test_a_mix_with_a_stream_reads_a_list_as_shards_that_growth_leaves_alone():
    def part(size):
        mixed = mix({"a": Listed([0]), "b": Pipeline(range(size), transform=abs)}, {"a": 1, "b": 2}, schedule=LATER)
        assert mixed.dataset.schedule == ((0, (1, 2)), (9, (0, 1)))
        return mixed.dataset.parts["b"].dataset

    assert list(part(1100)) == list(range(1100))
    assert part(1100).shards[:2] == part(3000).shards[:2]


LATER = {9: {"b": 1, "a": 0}}


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ([[1]], {"epoch_size": 5}, "steps_per_epoch"),
        ([{"x": 1}], {}, "same fields"),
        (Pipeline([[1]], collate_fn=list), {}, "same collate"),
        (Pipeline([[1]], lengths=sum), {}, "same function for lengths"),
        (Listed([]), {}, "no samples"),
        ([[1]], {"schedule": {5: {"a": 1}}}, "weights from draw 5 name"),
        ([[1]], {"schedule": {-1: {"a": 1, "b": 1}}}, "weights by draw"),
        ([[1]], {"schedule": {5: {"a": 0, "b": 0}}}, "Every weight from draw 5 is 0"),
    ],
)
def test_a_mix_with_a_stream_is_checked(other, options, message):
    with pytest.raises(SettingsError, match=message):
        mix({"a": Pipeline(Lanes([[1]]), lengths=len), "b": other}, {"a": 1, "b": 1}, **options)


def test_packed_parts_need_one_row_length():
    with pytest.raises(SettingsError, match="row length"):
        mix({"a": packed(Listed([[1]]), 4), "b": packed([[1]], 8)}, {"a": 1, "b": 1})
