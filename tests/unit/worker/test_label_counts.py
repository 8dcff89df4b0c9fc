"""The counts of each kind of label."""

import numpy as np
import pytest
import torch

from batchwire import SettingsError
from batchwire_server import Pipeline
from batchwire_server.ipc.jobs import CountLabels
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker import label_counts
from batchwire_server.worker.columns import label_codes


@pytest.fixture(autouse=True)
def _time_for_every_sample(monkeypatch):
    monkeypatch.setattr(label_counts, "_SECONDS", 1000)


def count(labels, given=False, tokens=(), **options):
    rows = [{"input_ids": list(tokens), "labels": one} for one in labels]
    pipeline = Pipeline(rows, labels=labels if given else None, **options)
    job = CountLabels("data", range(len(rows)), None if given else "labels")
    (found,) = label_counts.count_labels(Fetcher("data", pipeline), job).values()
    return found


def by_name(found):
    return {one["name"]: one["count"] for one in found["counts"]}


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("labels", "names", "kind", "counts"),
    [
        ([1, 1, 0], "abc", "class", {"a": 1, "b": 2, "c": 0}),
        ([-1, -1], "ab", "class", {"-1": 2, "a": 0, "b": 0}),
        ([0.0, 1.0, 1.0], None, "class", {"0.0": 1, "1.0": 2}),
        (["x", "y", "x"], None, "class", {"x": 2, "y": 1}),
        (torch.tensor([[1.0, 0, 1], [1, 0, 0]]), "abc", "multi", {"a": 2, "b": 0, "c": 1}),
        (np.array([[True, False], [True, True]]), None, "multi", {"0": 2, "1": 1}),
        ([[], [0, 1], [1]], "abc", "list", {"a": 1, "b": 2, "c": 0}),
        ([[0, 1], [1, 1]], "abc", "list", {"a": 1, "b": 3, "c": 0}),
        ([["x"], ["x", "y"], []], None, "list", {"x": 2, "y": 1}),
    ],
)
def test_classes(labels, names, kind, counts, given):
    found = count(labels, given, label_names=names and list(names))
    assert (found["kind"], by_name(found), found["counted"]) == (kind, counts, len(labels))


def test_tags_are_not_taken_for_a_0_or_1_for_each_class():
    found = count([[1, 1], [0, 1]], tokens=[7, 8], label_names=["O", "PER"])
    assert (found["kind"], by_name(found)) == ("token", {"O": 1, "PER": 3})


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("labels", [[0.5, 2.0, -1e308, 1e308], [[0.5, 2.0], [-1e308, 1e308]]])
def test_numbers(labels, given):
    found = count(labels, given)
    assert (found["min"], found["median"], found["max"], found["total"]) == (-1e308, 0.5, 1e308, 4)
    assert (found["counts"][0], found["counts"][20], found["counts"][-1], sum(found["counts"])) == (1, 2, 1, 4)


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ([[5, 6], [7]], "token ids"),
        (["one answer", "another"], "another text in every sample"),
        ([np.zeros((4, 4), int)], r"shape \(4, 4\)"),
        ([float("nan")], "NaN"),
        ([[], []], "has a label"),
    ],
)
def test_what_has_no_classes_says_so(labels, reason):
    with pytest.raises(SettingsError, match=reason):
        count(labels)


def test_a_language_models_labels_are_no_classes():
    with pytest.raises(SettingsError, match="No class labels"):
        count([[-100, 8], [7, 8]], tokens=[7, 8])


@pytest.mark.parametrize("labels", [[[1], [1, 2]], np.array([[1], [1, 2]], object)])
def test_lists_are_no_classes_to_balance(labels):
    with pytest.raises(SettingsError, match="one class per sample, but holds lists"):
        label_codes(labels)


def test_both_ends_of_very_many_classes_are_listed():
    found = count([*range(3000), *range(2999), 0], given=True)
    assert (found["classes"], len(found["counts"]), len(found["rarest"])) == (3000, 1000, 1000)
    assert (found["counts"][0], found["rarest"][-1]) == ({"name": "0", "count": 3}, {"name": "2999", "count": 1})


@pytest.mark.parametrize("size", [1, 2, 10, 360, 1000])
def test_samples_are_read_once_each_and_any_first_few_are_spread(size):
    order = list(label_counts._scattered(size))
    assert sorted(order) == list(range(size))
    assert size < 100 or {index * 5 // size for index in order[:10]} == set(range(5))


@pytest.mark.parametrize("labels", [["x", "y", "x"], [["x"], ["x", "y"], []]])
def test_a_series_that_was_split_from_a_table_is_read_by_position(labels):
    series = pytest.importorskip("pandas").Series(labels, index=[7, 5, 9])
    assert by_name(count(series, given=True)) == {"x": 2, "y": 1}
