import pytest
from torch.utils.data import DataLoader

from batchwire_server.collate.padding import pad_collate
from batchwire_server.sources.simple import SimpleDataset


def test_it_serves_its_own_copy_of_the_list():
    samples = ["a", "b", "c"]
    dataset = SimpleDataset(samples)
    samples.clear()
    assert (len(dataset), dataset[1], dataset.__getitems__([2, 0, 2])) == (3, "b", ["c", "a", "c"])
    with pytest.raises(IndexError):
        dataset[3]


def test_it_works_in_a_local_data_loader():
    dataset = SimpleDataset([([7] * (index + 1), index) for index in range(10)])
    batches = list(DataLoader(dataset, batch_size=3, collate_fn=pad_collate))
    assert [tuple(ids.shape) for ids, _, _ in batches] == [(3, 3), (3, 6), (3, 9), (1, 10)]
