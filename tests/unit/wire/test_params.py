import json
from argparse import Namespace
from collections import OrderedDict
from enum import IntEnum
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchwire import SettingsError
from batchwire.checkpoint import SavedParams, with_params, without_params
from batchwire.wire.params import from_text, pack, pack_params, to_text, unpack
from batchwire.wire.settings import Cursor

TEXTS = st.text(max_size=4) | st.sampled_from(["$tuple", "$path", "$namespace", ' params={"'])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | st.sampled_from([Path("a/b"), Path("/")])
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(TEXTS | st.integers() | st.tuples(st.booleans()), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_value_comes_back_with_its_types(value):
    text = to_text(pack_params({"x": value}))
    json.loads(text, parse_constant=pytest.fail)
    assert repr(unpack("x", from_text(text)["x"])) == repr(value)


@given(VALUES, VALUES)
def test_other_values_are_other_variants(one, other):
    assert (to_text(pack_params({"x": one})) == to_text(pack_params({"x": other}))) == (repr(one) == repr(other))


def test_the_order_of_names_does_not_count():
    assert to_text(pack_params({"a": 1, "b": 2})) == to_text(pack_params({"b": 2, "a": 1}))


def test_a_numpy_scalar_is_its_value():
    assert repr(pack("x", [np.int64(3), np.float32(0.5), np.True_])) == "[3, 0.5, True]"


@pytest.mark.parametrize(
    "value", [torch.ones(1), np.ones(1), len, {1}, b"", OrderedDict(), IntEnum("Size", "A").A, [Namespace()]], ids=type
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(SettingsError, match=r"The parameter x (is|holds) a \w+, and only plain data"):
        pack_params({"x": value})


def test_a_cycle_and_a_large_value_are_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(SettingsError, match="nested too deeply"):
        pack("x", cycle)
    with pytest.raises(SettingsError, match="The largest is indices"):
        to_text(pack_params({"size": 1, "indices": list(range(10_000))}))


@pytest.mark.parametrize("value", [{"$class": "os.system"}, {"$tuple": 1}, {"$items": [[[], 1]]}, {"$float": "x"}])
def test_a_malformed_tag_is_refused(value):
    with pytest.raises(SettingsError, match="The parameter x cannot be read"):
        unpack("x", value)


@given(st.tuples(*[st.dictionaries(TEXTS, VALUES, max_size=2).map(pack_params)] * 3))
def test_a_state_keeps_them(parts):
    cursor = Cursor(fingerprint="reviews v3")
    assert without_params(with_params(cursor, SavedParams(*parts))) == (cursor, parts)
