"""What the deep comparison of two batches notices, and what it lets pass."""

import copy
import dataclasses
import enum
import functools
import pathlib
import warnings
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

from batchwire.wire.codec.records import make_record
from batchwire_server.worker.comparison.values import differences

NAN = float("nan")
Pair = namedtuple("Pair", "x y")
Color = enum.IntEnum("Color", "RED GREEN")


class Slotted:
    __slots__ = ("__hidden", "size")

    def __init__(self, size, hidden=0):
        self.size, self.__hidden = size, hidden


class Graph:
    """With a part that refers back to it, and three kinds of cache."""

    def __init__(self, edges):
        self.store = SimpleNamespace(edges=torch.tensor(edges), owner=self, weak=weakref.ref(self))
        self._cache, self.scratch = {}, None

    @functools.cached_property
    def degree(self):
        return len(self.store.edges)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scratch"}


def quietly(make, *arguments, **options):
    with warnings.catch_warnings(action="ignore"):  # Of layouts that torch calls prototypes.
        return make(*arguments, **options)


def nested(*sizes, layout=torch.jagged):
    return quietly(torch.nested.nested_tensor, [torch.ones(size) for size in sizes], layout=layout)


def palette(color):
    picture = Image.new("P", (2, 2))
    picture.putpalette(color)
    return picture


def with_attribute(value, **attributes):
    vars(value).update(attributes)
    return value


def found(own, served):
    return [(one.path, one.aspect) for one in differences(own, served) if not one.harmless]


EYE, IMAGES = torch.eye(3), torch.rand(2, 3, 4, 4)
DIFFERENT = [
    (lambda: ([1, 2], (1, 2)), "batch", "type"),
    (lambda: ([1], [1.0]), "batch[0]", "type"),
    (lambda: ([True], [1]), "batch[0]", "type"),
    (lambda: ([Color.RED], [1]), "batch[0]", "type"),
    (lambda: ({Color.RED: 0}, {1: 0}), "list(batch)[0]", "type"),
    (lambda: (OrderedDict(a=1), {"a": 1}), "batch", "type"),
    (lambda: (pathlib.Path("a"), "a"), "batch", "type"),
    (lambda: (pathlib.Path("a"), pathlib.Path("b")), "batch", "value"),
    (lambda: ([1, 2], [1]), "batch", "length"),
    (lambda: ({"a": 1, "b": 2}, {"a": 1}), "batch", "keys"),
    (lambda: ({"a": 1, "b": 2}, {"b": 2, "a": 1}), "batch", "keys"),
    (lambda: ({1, 2}, {1, 3}), "sorted(batch)[1]", "value"),
    (lambda: (Pair(1, NAN), Pair(1, 0.0)), "batch.y", "value"),
    (lambda: (EYE, EYE.double()), "batch", "dtype"),
    (lambda: (EYE, EYE[None]), "batch", "shape"),
    (lambda: (EYE, EYE * NAN), "batch", "value"),
    (lambda: (EYE.bfloat16(), EYE.bfloat16() * 2), "batch", "value"),
    (lambda: (torch.tensor(2**60), torch.tensor(2**60 + 1)), "batch", "value"),
    (lambda: (IMAGES.to(memory_format=torch.channels_last), IMAGES), "batch", "format"),
    (lambda: (with_attribute(EYE.clone(), unit="mm"), EYE), "batch.unit", "attribute"),
    (lambda: (EYE.to_sparse(), EYE), "batch", "format"),
    (lambda: (EYE.to_sparse(), EYE.flip(0).to_sparse()), "batch.indices()", "value"),
    (lambda: (quietly(EYE.to_sparse_csr), quietly((2 * EYE).to_sparse_csr)), "batch.values()", "value"),
    (lambda: (nested(1, 2), nested(1, 3)), "batch[1]", "shape"),
    (lambda: (nested(1, 2), nested(1, 2, layout=torch.strided)), "batch", "format"),
    (lambda: (np.arange(2), np.arange(2, dtype=np.int32)), "batch", "dtype"),
    (lambda: (np.array(["a", "b"]), np.array(["a", "c"])), "batch", "value"),
    (lambda: (np.float32(1), np.float32(2)), "batch", "value"),
    (lambda: (np.array([{"a": 1}]), np.array([{"a": 2}])), "batch.flat[0]['a']", "value"),
    (lambda: (Image.new("L", (2, 2)), Image.new("P", (2, 2))), "batch", "dtype"),
    (lambda: (Image.new("L", (2, 2)), Image.new("L", (2, 2), 9)), "np.asarray(batch)", "value"),
    (lambda: (palette([1, 2, 3]), palette([3, 2, 1])), "batch.getpalette('RGBA')", "value"),
    (lambda: (Slotted(1), Slotted(2)), "batch.size", "value"),
    (lambda: (Slotted(1), Slotted(1, hidden=1)), "batch._Slotted__hidden", "value"),
    (lambda: (Graph([0, 1]), Graph([1, 0])), "batch.store.edges", "value"),
    (lambda: (range(2), range(3)), "batch", "value"),
]


@pytest.mark.parametrize(("make", "path", "aspect"), DIFFERENT)
def test_each_difference_is_found_once_and_nothing_differs_from_its_twin(make, path, aspect):
    own, served = make()
    assert found(own, served) == [(path, aspect)]
    assert found(own, copy.copy(own) if own is EYE else make()[0]) == []


def test_both_sides_of_a_value_are_told_with_its_place():
    (one,) = differences({"x": torch.tensor([[NAN, 1, 255]])}, {"x": torch.tensor([[NAN, 1, 1]])})
    assert (one.path, one.own, one.served) == ("batch['x']", "255.0 at [0, 2]", "1.0 (1 of 3 values differ)")


def test_what_a_training_step_cannot_tell_apart_is_no_fault(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.jpg")
    used = Graph([0, 1])
    used._cache["degree"] = used.scratch = used.degree
    with Image.open(tmp_path / "a.jpg") as opened:
        pairs = [
            (defaultdict(list, a=[NAN]), {"a": [float("nan")]}),
            (torch.ones(2, requires_grad=True), torch.ones(2)),
            (torch.nn.Parameter(EYE), EYE.clone()),
            (IMAGES[..., ::2], IMAGES[..., ::2].contiguous()),
            (np.array([1], ">i4"), np.array([1], "<i4")),
            (np.array(["NaT"], "M8[s]"), np.array(["NaT"], "M8[s]")),
            (np.str_("cat"), "cat"),
            (EYE.shape, (3, 3)),
            (opened, Image.new("RGB", (2, 2))),
            (used, Graph([0, 1])),
        ]
        assert found(*map(list, zip(*pairs, strict=True))) == []


def test_a_stand_in_passes_only_for_a_record_that_has_nothing_but_fields():
    @dataclasses.dataclass(frozen=True, order=True, slots=True)
    class Plain:
        x: int = 0

    @dataclasses.dataclass
    class Derived:
        x: int = 0

        def __post_init__(self):
            self.double = 2 * self.x

    class Sized(NamedTuple):
        x: int = 0

        @property
        def area(self):
            return self.x**2

    def stand_in(record, value=0):
        return make_record(
            "namedtuple" if isinstance(record, tuple) else "dataclass", type(record).__name__, ("x",), [value]
        )

    assert found(Plain(), stand_in(Plain())) == []
    assert found(Pair(1, 2), make_record("namedtuple", "Pair", Pair._fields, [1, 2])) == []
    assert found(Plain(), stand_in(Plain(), 1)) == [("batch.x", "value")]
    assert found(Derived(), stand_in(Derived())) == [("batch.double", "attribute")]
    (one,) = differences(Sized(), stand_in(Sized()))
    assert (one.served, one.unregistered) == ("a stand-in without area", "Sized")
