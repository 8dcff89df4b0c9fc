import pickle
from collections import namedtuple
from functools import partial

import pytest
from torch.utils.data import DataLoader, SubsetRandomSampler

from batchwire.errors import SettingsError
from batchwire_server.collate.padding import PadCollate, pad_collate
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.transforms.mix import mix
from batchwire_server.transforms.pack import packed

A = [{"input_ids": [1, 2], "labels": 0}, {"input_ids": [3], "labels": 1}]
B = [{"labels": 1, "input_ids": [4, 5, 6]}]


def both(a, b, **options):
    return mix({"a": a, "b": b}, {"b": 1, "a": 3}, **options)


def count_tokens(sample):
    return len(sample["input_ids"])


def test_parts_are_joined_with_their_facts():
    a = Pipeline(A, collate_fn=PadCollate(), lengths=[2, 1], labels=[0, 1], label_names=["no", "yes"])
    b = Pipeline(B, collate_fn=PadCollate(), lengths=count_tokens, labels=[1], label_names=["no", "yes"])
    mixed = both(a, b)
    assert (mixed.dataset.sizes, mixed.dataset.weights, mixed.dataset.epoch_size) == ([2, 1], [3, 1], 3)
    assert (mixed.lengths.tolist(), mixed.labels.tolist(), mixed.label_names) == ([2, 1, 3], [0, 1, 1], ["no", "yes"])
    assert mixed.collate_fn(mixed.dataset.__getitems__([2, 1]))["input_ids"].tolist() == [[4, 5, 6], [3, 0, 0]]


def test_one_length_function_is_kept_and_a_missing_fact_is_dropped():
    mixed = both(Pipeline(A, lengths=count_tokens, labels=[0, 1]), Pipeline(B, lengths=count_tokens))
    assert (mixed.lengths, mixed.labels) == (count_tokens, None)


def test_a_bare_dataset_follows_the_pipelines():
    mixed = both(A, Pipeline([None, *B], collate_fn=PadCollate(multiple=8), on_error="skip"))
    assert (mixed.collate_fn, mixed.on_error) == (PadCollate(multiple=8), "skip")
    assert both([1], [2]).collate_fn([1, 2]).tolist() == [1, 2]


def test_collates_built_alike_are_the_same_and_an_explicit_one_wins():
    a, b = (Pipeline(data, collate_fn=partial(pad_collate, pad_value=1)) for data in (A, B))
    assert both(a, b).collate_fn is a.collate_fn
    assert both(a, Pipeline(B), collate_fn=list).collate_fn is list


def test_the_first_loader_lends_its_settings_and_a_difference_is_logged(caplog):
    assert both(DataLoader(A, batch_size=2), DataLoader(B, batch_size=3)).defaults.batch_size == 2
    assert "not those of 'b', {'batch_size': 3" in caplog.text


def test_every_reseed_hook_gets_a_seed_of_its_own():
    seeds = []
    mixed = both(Pipeline(A, reseed=seeds.append), Pipeline(B, reseed=seeds.append))
    for seed in (5, 6, 5):
        mixed.reseed(seed)
    assert (len(set(seeds)), seeds[4:]) == (4, seeds[:2])


def test_the_fingerprint_follows_parts_weights_and_epoch_size():
    def fingerprint(second="y", weight=1, epoch_size=None):
        parts = {"a": Pipeline(A, fingerprint="x"), "b": Pipeline(B, fingerprint=second)}
        return mix(parts, {"a": 1, "b": weight}, epoch_size=epoch_size).fingerprint

    assert (fingerprint(None), fingerprint()) == (None, fingerprint())
    assert len({fingerprint(), fingerprint("z"), fingerprint(weight=2), fingerprint(epoch_size=9)}) == 4


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (A, [{"input_ids": [1]}], r"same fields, but 'a' has .*'labels'.* and 'b' has \{'input_ids': 'sequence'\}"),
        (A, [{"input_ids": [1], "labels": [1]}], "'labels': 'value'.*'labels': 'sequence'"),
        ([([1], 0)], [([1], 0, 0)], "same fields"),
        (Pipeline(A, label_names="ny"), Pipeline(B, label_names="nm"), "label 1, but 'a' has 'y' and 'b' has 'm'"),
        (Pipeline(A, label_names="ny"), Pipeline(B, label_names="n"), "number of labels.*labels_from"),
        (Pipeline(A, collate_fn=PadCollate()), Pipeline(B, collate_fn=PadCollate(side="left")), "collate.*'left'"),
        (Pipeline(A, collate_fn=lambda batch: 1), Pipeline(B, collate_fn=lambda batch: 2), "same collate"),
        (Pipeline(A), Pipeline(B, on_error="skip"), "same on_error"),
        (Pipeline(A, decode=lambda ids: ["x"]), Pipeline(B, decode=lambda ids: ["y"]), "one tokenizer"),
        (packed(Pipeline(A), 4), packed(Pipeline(B), 8), "same row length"),
        (DataLoader(A, sampler=SubsetRandomSampler([0])), B, "DataLoader of 'a' draws with the sampler"),
        (A, [], "'b' has no samples"),
        (A, mix({"c": B}, {"c": 1}), "'b' is itself a mix"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(a, b, message):
    with pytest.raises(SettingsError, match=message):
        both(a, b)


@pytest.mark.parametrize(
    ("weights", "epoch_size", "message"),
    [
        ({"b": 1}, None, r"parts are \['a'\], but the weights name \['b'\]"),
        ({"a": -1}, None, "weight of 'a'"),
        ({"a": float("nan")}, None, "weight of 'a'"),
        ({"a": 0}, None, "Every weight is 0"),
        ([1], None, "by name"),
        ({"a": 1}, 0, "epoch_size"),
    ],
)
def test_bad_settings_are_refused(weights, epoch_size, message):
    with pytest.raises(SettingsError, match=message):
        mix({"a": A}, weights, epoch_size=epoch_size)


def test_a_bare_pipeline_has_no_say_in_the_defaults_also_once_it_is_copied():
    bare = pickle.loads(pickle.dumps(Pipeline([1, 2])))
    defaults = both(bare, DataLoader([3, 4], batch_size=8, shuffle=True)).defaults
    assert (defaults.batch_size, defaults.shuffle) == (8, True)


def test_parts_are_compared_by_position_or_by_key_as_they_are_collated():
    named, swapped = namedtuple("Named", "x y"), namedtuple("Swapped", "y x")
    assert len(both([named([1], "a")], [([2], "b")]).dataset) == 2
    for one, other in [((5, 6), {0: 3, 1: 4}), (named([1], "a"), swapped("b", [2]))]:
        with pytest.raises(SettingsError, match="the same fields"):
            both([one], [other])
