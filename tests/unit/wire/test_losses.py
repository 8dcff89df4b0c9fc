"""What does not reach the trainer is named, in a warning or in an error."""

import collections
import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchwire import DataError, SettingsError, register
from batchwire.streams.attributes import dataset_attribute
from batchwire.wire.codec import decode
from tests.support import assert_same
from tests.support.codec import frame_bytes, with_types


@pytest.fixture(autouse=True)
def _no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(decode, "_warned", set())


@dataclasses.dataclass
class Counted:
    x: int


@pytest.mark.parametrize(
    "value",
    [
        np.zeros(2).view(type("Spaced", (np.ndarray,), {})),
        type("ScaledDict", (dict,), {})(x=1),
        type("ScaledUserDict", (collections.UserDict,), {})(x=1),
        type("ScaledList", (list,), {"__slots__": ("scale",)})([1]),
        Counted(1),
    ],
    ids=type,
)
def test_lost_attributes_are_warned_of_once(value, caplog):
    plain, expected = frame_bytes([value]), with_types([value])
    value.scale = 3
    line = f"batchwire.register({type(value).__name__})"
    with pytest.warns(UserWarning, match=r"without its attributes \(scale\)") as caught:
        for _ in range(2):
            assert repr(with_types([value])) == repr(expected)
    assert frame_bytes([value]) == plain
    assert len(caught) == caplog.text.count(line) == str(caught[0].message).count(line) == 1


class Repeating(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_what_loses_nothing_is_sent_as_it_was(tmp_path, caplog):
    from transformers import BatchEncoding, BatchFeature
    from transformers.utils import ModelOutput

    fields = {"x": torch.ones(2)}
    output = dataclasses.make_dataclass("Output", [("x", object, None), ("y", object, None)], bases=(ModelOutput,))
    mappings = [Repeating, collections.OrderedDict, collections.UserDict, SimpleNamespace, output]
    batch = [
        *[kind(**fields) for kind in mappings],
        *[kind(fields) for kind in (BatchEncoding, BatchFeature, collections.ChainMap)],
        *[collections.defaultdict(list, fields), np.matrix([[1]]), np.memmap(tmp_path / "a", mode="w+", shape=2)],
    ]
    assert frame_bytes(batch, ["types"]) == frame_bytes(batch)
    assert "arrives without" not in caplog.text


def test_a_registered_class_that_holds_what_cannot_be_sent_is_told_of_flatten():
    @register
    class Locking:
        def __init__(self):
            self.hook, self.lock = print, threading.Lock()

    with pytest.raises(DataError, match=r"batch\.hook is .*register\(Locking, flatten=\.\.\., unflatten=\.\.\.\)"):
        with_types(Locking())


def test_a_to_that_needs_more_than_the_device_is_named():
    @register
    class Demanding:
        def to(self, device, non_blocking):
            return self

    with pytest.raises(SettingsError, match=r"Demanding .* to\(device\(type='meta'\)\).*'non_blocking'"):
        with_types(Demanding(), "meta")
    assert_same(vars(with_types(Demanding())), {})


def test_the_advice_to_expose_says_that_it_gives_a_copy():
    with pytest.raises(AttributeError, match=r"expose=\['transform'\].* a copy .* changes no batch"):
        dataset_attribute(SimpleNamespace(info=lambda: {"attributes": []}), "transform")
