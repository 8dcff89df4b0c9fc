"""Datasets of large batches, for tests of the memory bound. Every byte says where it belongs."""

import os

import numpy as np

SAMPLE_BYTES = 200_000
_NOISE = np.random.default_rng(0).integers(0, 256, 31 * 2**20, np.uint8)


def sample(index, size=SAMPLE_BYTES):
    return _NOISE[index : index + size].copy()


def spiky_size(index):
    return 30 * 2**20 if index % 40 == 39 else SAMPLE_BYTES


class Patterned:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return sample(index)


class Spiky(Patterned):
    def __getitem__(self, index):
        return sample(index, spiky_size(index))


class Unrepeatable(Patterned):
    """Each sample is one byte over and over, which no seed decides."""

    def __getitem__(self, index):
        return np.full(2**20, os.urandom(1)[0], np.uint8)
