"""Datasets that are slow, leak, or hang as they load. They talk to their tests through files, as `faulty`'s do."""

import multiprocessing
import os
import time

import numpy as np
import torch

from tests.support.apps.faulty import Filled, Noisy, hang, note, tally


def wait_for_the_database():
    hang()


if note("hang-on-import").exists():
    wait_for_the_database()


def dawdle():
    tally("samples")
    time.sleep(0.02)


def get_stuck():
    note("stuck").write_text(str(os.getpid()))
    hang()


_lock = multiprocessing.Lock()  # One for all workers, as around a file that only one may read at a time.


def take_a_turn():
    with _lock:
        if note("hold-lock").exists():
            get_stuck()


class Leaky(Noisy):
    """While the test says so, each sample keeps a megabyte."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def __getitem__(self, index):
        if note("leak").exists():
            self.kept.append(np.ones(2**20, np.uint8))
            time.sleep(0.005)
        return super().__getitem__(index)


plain, leaky, large = Noisy(), Leaky(), Filled(4000, 300_000)
slow = Noisy(dawdle, at=range(1, 10**5, 2), size=10**5)
stuck, locking = Noisy(get_stuck), Noisy(take_a_turn)


def built(hangs=False):
    if hangs:
        tally("builds")
        wait_for_the_database()
    return torch.arange(4)
