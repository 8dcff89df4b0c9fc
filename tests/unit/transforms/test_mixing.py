import pytest

from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.transforms.mix import Mixture


class Recording(list):
    def __getitems__(self, indices):
        self.asked = indices
        return [self[index] for index in indices]

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_parts_are_joined_in_order():
    mixture = Mixture([["a", "b"], [], ["c"]], [3, 0, 1])
    assert (list(mixture), mixture[-1], len(mixture)) == (["a", "b", "c"], "c", 3)
    assert (mixture.sizes, mixture.weights, mixture.epoch_size) == ([2, 0, 1], [3.0, 0.0, 1.0], 3)
    with pytest.raises(IndexError):
        mixture.__getitems__([3])


def test_each_part_is_read_in_one_call_and_told_the_epoch():
    part = Recording("xyz")
    mixture = Mixture([["a", "b"], part], [1, 1], epoch_size=100)
    Fetcher("mix", Pipeline(mixture)).begin(4)
    assert mixture.__getitems__([4, 0, 2, 1, 4]) == ["z", "a", "x", "b", "z"]
    assert (part.asked, part.epoch, len(mixture), mixture.epoch_size) == ([2, 0, 2], 4, 5, 100)
