"""What a pipeline exposes of its dataset."""

from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import Subset

from batchwire import SettingsError
from batchwire_server import Pipeline, mix, packed


class Texts(list):
    def __init__(self, **attributes):
        super().__init__([[1, 2], [3], [4]])
        vars(self).update(attributes)


def test_the_usual_attributes_need_no_naming_and_are_left_out_if_they_cannot_be_sent():
    assert Pipeline(Subset(Texts(classes=list("abc"), mean=1), [0])).attributes == {"classes": list("abc")}
    assert Pipeline(Texts(classes=[print])).attributes == {}


def test_a_path_can_be_exposed():
    assert Pipeline(Texts(root=Path("data")), expose=["root"]).attributes == {"root": Path("data")}


def test_a_subsets_own_attribute_comes_first():
    subset = Subset(Texts(targets=[5, 6, 7]), [2])
    with pytest.raises(SettingsError, match="indices would not be the Subset's"):
        Pipeline(subset, expose=["targets"])
    subset.targets = [7]
    assert Pipeline(subset, expose=["targets"]).attributes == {"targets": [7]}


@pytest.mark.parametrize(
    ("expose", "message"),
    [
        ("mean", "must list public attributes"),
        (["_mean"], "must list public attributes"),
        (["std"], "'std', and this Texts has no such attribute"),
        (["steps"], r"cannot be sent: dataset\.steps\[1\]"),
        (["table"], "past the limit of 64 MB"),
    ],
)
def test_what_cannot_be_exposed_is_refused_at_once(expose, message):
    with pytest.raises(SettingsError, match=message):
        Pipeline(Texts(_mean=1, steps=[1, print], table=np.zeros(2**26 + 1, np.uint8)), expose=expose)


def test_mixing_and_packing_keep_what_is_still_true():
    def part(language):
        return Pipeline(Texts(size=9, language=language, ids=[7, 8, 9]), expose=["size", "language", "ids"])

    assert mix({"a": part("de"), "b": part("fr")}, {"a": 1, "b": 1}).attributes == {"size": 9}
    assert packed(part("de"), 4).attributes == {"size": 9, "language": "de"}
