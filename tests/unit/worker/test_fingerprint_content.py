"""The fingerprint and the probe see where values are and what objects hold, and start-up warns of the rest."""

import datetime
import enum
import itertools
import random
import re
import sqlite3
import uuid

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from batchwire import SettingsError
from batchwire.wire import fingerprints
from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.trials.describe import describe


@pytest.fixture(autouse=True)
def _few_readings(monkeypatch):
    monkeypatch.setattr("batchwire_server.worker.trials.fingerprint._READING_SECONDS", 0)


def described(dataset, **options):
    return describe(Fetcher("train", Pipeline(dataset, **options)), probe=True)


def states_differ(one, other):
    return one.fingerprint != other.fingerprint or fingerprints.differ(one.content, other.content)


def probes_differ(one, other):
    return any(other.probe.get(name, digest) != digest for name, digest in one.probe.items())


def swap_two(image):
    flat = image.flatten().clone()
    flat[[0, 7]] = flat[[7, 0]]
    return flat.view_as(image)


MOVES = {
    "BGR": lambda image: image.flip(0),
    "upside down": lambda image: image.flip(1),
    "mirrored": lambda image: image.flip(2),
    "transposed": lambda image: image.transpose(1, 2),
    "rolled by 7": lambda image: image.roll(7, 2),
    "two values swapped": swap_two,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_any_rearrangement_of_values_is_noticed(move, dtype):
    image = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0)).to(dtype)
    one, other = described([image]), described([MOVES[move](image)])
    assert states_differ(one, other)
    assert probes_differ(one, other)


@pytest.mark.parametrize("values", [[1e6, 1e-3, 2e-3], 1000 + np.arange(5000) / 1e6], ids=["few", "nearly equal"])
def test_so_is_one_that_is_small_beside_the_values(values):
    values = np.array(values)
    assert states_differ(described([values]), described([values[[0, 2, 1, *range(3, len(values))]]]))


@pytest.mark.parametrize("move", list(MOVES)[:5])
def test_and_one_on_another_processor_where_the_last_bits_differ_too(move):
    image = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    nudged = image.nextafter(image + 1)
    assert not states_differ(described([image]), described([nudged]))
    assert states_differ(described([image]), described([MOVES[move](nudged)]))


def test_a_collate_function_that_rearranges_shows_in_the_probe_alone():
    images = list(torch.rand(2, 3, 28, 28))
    one, other = described(images), described(images, collate_fn=lambda some: torch.stack(some).flip(1))
    assert (states_differ(one, other), probes_differ(one, other)) == (False, True)


class Record:
    def __init__(self, value):
        self.value, self.address, self.owner = value, id(self), self
        self.name = uuid.uuid4()


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


Side = enum.Enum("Side", "left right")
CONTENTS = [
    (1, 2),
    (1_700_000_000_000, 1_700_000_016_000),
    ("a", "b"),
    (torch.arange(4.0), torch.arange(4.0).flip(0)),
    ({"deep": [Slotted(1)]}, {"deep": [Slotted(2)]}),
    (Side.left, Side.right),
    ({1, 2}, {1, 3}),
    (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
    (torch.eye(3).to_sparse(), torch.eye(3).flip(0).to_sparse()),
    (np.array([None, "a"]), np.array([None, "b"])),
]


@pytest.mark.parametrize(("value", "changed"), CONTENTS)
@pytest.mark.parametrize("hold", [Record, Slotted, lambda value: {"field": Record(value)}])
def test_objects_count_by_their_content(hold, value, changed):
    one, again, other = (described([hold(held)], collate_fn=len) for held in (value, value, changed))
    assert one.fingerprint == other.fingerprint  # As in released checkpoints.
    assert (states_differ(one, again), states_differ(one, other)) == (False, True)
    assert one.warnings == []


def test_an_object_that_cannot_be_read_is_a_warning_unless_the_data_has_a_name():
    samples = [(1, sqlite3.Row)], [(1, iter([]))]
    assert described(samples[0], collate_fn=len).warnings == []
    (warning,) = described(samples[1], collate_fn=len).warnings
    assert "cannot read the content of list_iterator" in warning
    assert described(samples[1], collate_fn=len, fingerprint="v1").warnings == []


def test_integer_data_needs_no_second_part_and_a_copied_fingerprint_keeps_both():
    assert described([{"ids": np.arange(5), "text": "a", "score": 0.5}]).content == ""
    computed = described([torch.rand(4)])
    given = described([0], fingerprint=fingerprints.join(computed.fingerprint, computed.content))
    assert (given.fingerprint, given.content) == (computed.fingerprint, computed.content)


def test_the_second_part_is_as_checkpoints_hold_it():
    samples = [{"image": np.arange(600.0).reshape(2, 300) / (at + 1), "record": Slotted([at, "é"])} for at in range(9)]
    assert described(samples, collate_fn=len).content == "c8095ce06f2a7c48.b9583a0d.44458e11"


class Drawn:
    def __init__(self, sample, **attributes):
        vars(self).update(attributes, sample=sample)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.sample(self, index)


def noisy(scale=1, chance=1):
    def sample(self, index):
        return {"index": index, "noise": scale * self.rng.random() * (self.rng.random() < chance)}

    return Drawn(sample, rng=random.Random())


def test_a_field_from_an_owned_generator_counts_in_the_second_part_only():
    one, again, other = described(noisy()), described(noisy()), described(noisy(2))
    released = described(Drawn(lambda _, index: {"index": index, "noise": random.Random().random()}))
    assert one.fingerprint == other.fingerprint == released.fingerprint
    assert (states_differ(one, again), states_differ(one, other)) == (False, True)
    assert (one.warnings, one.notes) == ([], ["seeding for each batch: dataset.rng"])


def test_rare_draws_give_one_fingerprint_however_many_readings_there_is_time_for(monkeypatch):
    hurried = described(noisy(chance=0.01))
    monkeypatch.setattr("batchwire_server.worker.trials.fingerprint._READING_SECONDS", 1000)
    thorough = described(noisy(chance=0.01))
    assert (hurried.fingerprint, hurried.content) == (thorough.fingerprint, thorough.content)


@pytest.mark.parametrize("seed", range(4))
def test_an_alias_is_what_the_first_release_made_of_a_seeded_generators_rare_draws(seed, monkeypatch):
    monkeypatch.setattr("batchwire_server.worker.trials.fingerprint._READING_SECONDS", 1000)

    def build():
        return Drawn(
            lambda self, at: {"a": self.rng.random() < 0.01, "b": self.rng.random() < 0.01}, rng=random.Random(seed)
        )

    found = described(build())
    monkeypatch.setattr("batchwire_server.pipeline.generators.GENERATORS", ())  # It found none.
    assert described(build()).fingerprint in (found.fingerprint, *found.aliases)


def test_an_inner_set_epoch_counts_in_the_second_part_only():
    class Shifting(Drawn):
        shift = 0

        def set_epoch(self, epoch):
            self.shift = epoch + 1

    one, other = (
        described(Subset(kind(lambda self, at: at + self.shift, shift=0), range(9))) for kind in (Shifting, Drawn)
    )
    assert one.fingerprint == other.fingerprint
    assert one.content
    assert probes_differ(one, other)


class Reshuffled(Drawn):
    def set_epoch(self, epoch):
        self.order = np.random.default_rng(self.seed).permutation(20)


WARNINGS = {
    "the same batch came out differently.* in noise\\.": lambda: Drawn(
        lambda _, index: {"index": index, "noise": np.random.default_rng().random()}
    ),
    "the same batch came out differently": lambda: Drawn(lambda self, _: next(self.count), count=itertools.count()),
    r"set_epoch\(0\) gave other samples": lambda: Reshuffled(lambda self, at: self.order[at], seed=None),
    "follows the state of dataset.rng without": lambda: Drawn(
        lambda self, at: np.random.Generator(self.rng.bit_generator.jumped(at)).random(), rng=np.random.default_rng(0)
    ),
}


@pytest.mark.parametrize("message", WARNINGS)
def test_what_does_not_repeat_is_a_warning(message):
    (warning,) = described(WARNINGS[message]()).warnings
    assert re.search(f"^train: .*{message}", warning)


class Curriculum:
    """A sampler that calls `change(dataset, epoch)` for each epoch."""

    def __init__(self, dataset, change):
        self.dataset, self.change = dataset, change

    def set_epoch(self, epoch):
        self.change(self.dataset, epoch)

    def __iter__(self):
        return iter(range(20))


def test_a_sampler_that_changes_the_samples_is_refused_unless_the_dataset_makes_that_change_too():
    class Following(Drawn):
        def set_epoch(self, epoch):
            self.level = epoch

    def served(kind, change):
        dataset = kind(lambda self, at: at + self.level, level=0)
        return described(DataLoader(dataset, sampler=Curriculum(dataset, change)))

    def assign(dataset, epoch):
        dataset.level = epoch

    with pytest.raises(SettingsError, match=r"Curriculum changes dataset\.level"):
        served(Drawn, assign)
    assert served(Following, assign).warnings == []
    assert served(Following, lambda dataset, epoch: dataset.set_epoch(epoch + 5)).warnings == []
    assert served(Drawn, lambda dataset, _: setattr(dataset, "cache", [1])).warnings == []


def test_what_repeats_is_none():
    assert described(Reshuffled(lambda self, at: self.order[at], seed=1)).warnings == []
    assert described(Drawn(lambda _, at: (at, random.Random().random())), collate_fn=len).warnings == []
