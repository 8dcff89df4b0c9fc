"""What the fingerprint notices and what it lets pass, and how a sample's length is found."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from batchwire import SettingsError
from batchwire.wire import fingerprints
from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.columns import read_lengths
from batchwire_server.worker.trials.describe import describe
from tests.support.apps.inspected import Made


def described(dataset, name="train", **options):
    return describe(Fetcher(name, Pipeline(dataset, **options)), probe=True)


def fingerprint(dataset, **options):
    found = described(dataset, **options)
    return fingerprints.join(found.fingerprint, found.content)


def changed(values, index, value):
    values = values.clone() if isinstance(values, torch.Tensor) else list(values)
    values[index] = value
    return values


ROWS = [{"ids": [index, 2], "text": f"t{index}"} for index in range(100)]
TABLE = torch.arange(300.0).reshape(100, 3)


def test_changed_data_is_noticed():
    prints = [
        fingerprint(ROWS),
        fingerprint(ROWS[:-1]),
        fingerprint(ROWS[::-1]),
        fingerprint(changed(ROWS, 0, {"ids": [0, 3], "text": "t0"})),
        fingerprint(changed(ROWS, 99, {"ids": [99, 2], "text": "other"})),
        fingerprint([{"tokens": row["ids"], "text": row["text"]} for row in ROWS]),
        fingerprint(ROWS, labels=[0] * 100),
        fingerprint(ROWS, labels=changed([0] * 100, 50, 1)),
        fingerprint(ROWS, lengths=[2] * 100),
        fingerprint(ROWS, lengths=changed([2] * 100, 50, 3)),
        fingerprint(TensorDataset(TABLE)),
        fingerprint(TensorDataset(changed(TABLE, 50, 0))),
        fingerprint(Subset(ROWS, list(range(90)))),
        fingerprint(Subset(ROWS, changed(range(90), 40, 95))),
        *[fingerprint(list(floats)) for floats in (TABLE, -TABLE, TABLE * 1.01, TABLE.flip(1))],
        *[fingerprint([Image.new("RGB", (2, 2), colour)]) for colour in ("red", "blue")],
    ]
    assert len(set(prints)) == len(prints)


def test_a_change_between_the_probes_is_not_noticed_unless_the_user_names_the_version():
    edited = changed(ROWS, 50, {"ids": [], "text": ""})
    assert fingerprint(edited) == fingerprint(ROWS)
    assert fingerprint(edited, fingerprint="v2") == "v2"


def test_the_name_the_collate_and_the_loaders_settings_do_not_count():
    assert fingerprint(ROWS) == fingerprint(DataLoader(ROWS, batch_size=7, shuffle=True), name="b", collate_fn=list)


def test_moved_files_do_not_count(tmp_path):
    def listing(folder, name):
        (tmp_path / folder).mkdir(exist_ok=True)
        (path := tmp_path / folder / name).touch()
        return [(path, str(path), 1)]

    assert fingerprint(listing("a", "cat.jpg")) == fingerprint(listing("b", "cat.jpg"))
    assert fingerprint(listing("a", "cat.jpg")) != fingerprint(listing("a", "dog.jpg"))


def test_the_last_bits_of_computed_floats_do_not_count():
    values = torch.linspace(-1, 2, 1000).reshape(10, 100).exp()
    one, other = described(list(values)), described(list(values.nextafter(values + 1)))
    assert one.fingerprint == other.fingerprint
    assert not fingerprints.differ(one.content, other.content)
    assert all(other.probe.get(name, digest) == digest for name, digest in one.probe.items())


def test_randomness_and_addresses_do_not_count_and_the_fields_beside_them_do():
    def noisy(shift):
        unseeded = np.random.default_rng()
        return Made(100, lambda index: (torch.rand(3), unseeded.random(4), object(), index + shift))

    assert fingerprint(noisy(0)) == fingerprint(noisy(0)) != fingerprint(noisy(1))


def test_a_bad_first_sample_does_not_keep_a_dataset_from_being_described():
    found = described(Made(100, lambda index: {"x": torch.ones(3) * (1 / index)}))
    assert found.fields == {"x": {"dtype": "float32", "shape": [1, 3]}}


def test_a_subset_of_text_keys_a_huge_one_and_a_tensor_dataset_with_no_tensors():
    class Lazy(Made, TensorDataset):
        pass

    table = {"a": 1, "b": 1}
    assert fingerprint(Subset(table, ["a", "b"])) != fingerprint(Subset(table, ["b", "a"]))
    assert described(Subset(range(10**12), range(10**11))).defaults.size == 10**11
    assert fingerprint(Lazy(100, str)) == fingerprint(Made(100, str))


def test_a_distributed_sampler_over_part_of_the_dataset_draws_no_more():
    loader = DataLoader(ROWS, sampler=DistributedSampler(range(80), 2, 0))
    assert described(loader).defaults.sampler.draws == 80


def test_a_batch_sampler_is_refused_where_the_loader_makes_no_batches():
    with pytest.raises(SettingsError, match="'pairs' yields batches"):
        described(DataLoader(ROWS, batch_size=None), samplers={"pairs": [[0, 1]]})


@pytest.mark.parametrize(
    ("sample", "lengths"),
    [
        ([1] * 5, None),
        (([1] * 5, 0), None),
        (("text", 1, torch.ones(5, 80)), None),
        ({"label": 3, "words": ["a"], "tokens": np.ones(5)}, None),
        ({"labels": [0] * 77, "a_input_ids": [1] * 3, "b": {"input_ids": [1] * 5}}, None),
        ({"input_ids": torch.ones(1, 5)}, None),
        ("five words are in here", lambda text: len(text.split())),
        ("anything", torch.tensor([5])),
    ],
)
def test_the_length_of_a_sample(sample, lengths):
    assert read_lengths(Fetcher("train", Pipeline([sample], lengths=lengths)), range(1)).tolist() == [5]


@pytest.mark.parametrize("lengths", [[1.5], [-1], [[1, 2]], ["3"]])
def test_lengths_that_are_no_counts_are_refused(lengths):
    with pytest.raises(SettingsError, match="must be whole numbers"):
        read_lengths(Fetcher("train", Pipeline([0], lengths=lengths)), range(1))


class Moody:
    """Seldom augments, by a generator that nothing seeds."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"steady": index, "moody": index + (np.random.default_rng().random() < 0.1)}


def test_rare_randomness_of_a_datasets_own_does_not_tell_replicas_apart():
    assert len({fingerprint(Moody()) for _ in range(10)}) == 1
    assert all(list(describe(Fetcher("moody", Pipeline(Moody())), probe=True).probe) == ["steady"] for _ in range(10))


class Counted:
    def __init__(self, sample):
        self.sample, self.loads = sample, 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.loads += 1
        return self.sample(index)


@pytest.mark.parametrize(("sample", "more"), [(int, 1), (lambda _: torch.rand(2), 16)], ids=["fixed", "augmented"])
def test_the_probe_shares_the_fingerprints_loads_where_they_are_its_own(sample, more, monkeypatch):
    monkeypatch.setattr("batchwire_server.worker.trials.fingerprint._READING_SECONDS", 1000)
    shared = describe(Fetcher("train", Pipeline(dataset := Counted(sample))), probe=True).probe
    assert dataset.loads == 8 * (16 + more) + 1  # The last is for the outline of the fields.
    assert shared == describe(Fetcher("train", Pipeline(dataset, fingerprint="given")), probe=True).probe != {}


def test_a_collate_that_edits_its_samples_leaves_the_fingerprint_alone():
    def stamp(samples):
        for sample in samples:
            sample["seen"] = True
        return len(samples)

    one, other = (
        describe(Fetcher("train", Pipeline([{"x": at, "seen": False} for at in range(9)], collate_fn=fn)), probe=True)
        for fn in (stamp, len)
    )
    assert one.fingerprint == other.fingerprint


def test_the_fields_are_those_of_samples_that_the_probe_has_not_collated():
    def take_labels(samples):
        return torch.tensor([sample.pop("y") for sample in samples])

    found = describe(Fetcher("train", Pipeline([{"y": at} for at in range(9)], collate_fn=take_labels)), probe=True)
    assert found.fields == {"value": {"dtype": "int64", "shape": [1]}}


def test_randomness_that_only_batched_loading_has_stays_out_of_the_probe(monkeypatch):
    monkeypatch.setattr("batchwire_server.worker.trials.fingerprint._READING_SECONDS", 1000)
    flips = itertools.cycle([0, 0, 0, 0, 1])

    class Batched(list):
        def __getitems__(self, indices):
            flip = next(flips)
            return [index + flip for index in indices]

    assert describe(Fetcher("train", Pipeline(Batched(range(9)))), probe=True).probe == {}
