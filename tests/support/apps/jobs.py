"""Datasets for the tests of jobs. Each sample is its index."""

import time

from torch.utils.data import DataLoader, IterableDataset

from batchwire_server import Pipeline
from tests.support.apps.inspected import MARKUP, Made


def _slow(index):
    time.sleep(0.03)
    return index


def _bad_at(*bad):
    def load_sample(index):
        if index in bad:
            raise ValueError(f"unreadable {index} {MARKUP} /data/{'long_folder_name/' * 6}{index}.jpg")
        return index

    return load_sample


def _wordy(index):
    if index == 3:
        raise ValueError("a very long message\n" * 5000)
    return index


class _Rows(IterableDataset):
    def __iter__(self):
        return iter(range(24))


small = Made(2000, int)
numbers = DataLoader(Made(48, int), batch_size=4, shuffle=True)
slow = Made(100_000, _slow)
three = Pipeline(DataLoader(Made(40, _bad_at(1, 6, 38)), batch_size=4), on_error="skip")
many = Pipeline(DataLoader(Made(124, _bad_at(*range(1, 124, 4))), batch_size=4), on_error="skip")
failing = DataLoader(Made(8, _bad_at(3)), batch_size=2)
wordy = DataLoader(Made(8, _wordy), batch_size=2)
rows = Pipeline(DataLoader(_Rows(), batch_size=4), transform=_bad_at(5), on_error="skip")


def scaled(factor=1):
    return DataLoader(Made(48, lambda index: index * factor), batch_size=4, shuffle=True)
