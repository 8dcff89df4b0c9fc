"""Datasets that misbehave on purpose. They and their tests talk through files in the folder named by FAULTS."""

import ctypes
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from batchwire_server import Pipeline

SIZE = 200
TRAP = 101  # Not one of the samples that the fingerprint loads.


def note(name):
    return Path(os.environ["FAULTS"], name)


def first_time(name):
    try:
        note(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def tally(name):
    with note(name).open("a") as file:
        file.write(".")


class Noisy:
    """Each sample has its index, and a draw from each global generator. Those in `at` call `trap` first."""

    def __init__(self, trap=None, at=(TRAP,), size=SIZE):
        self.trap, self.at, self.size = trap, at, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.trap is not None and index in self.at and self.trap() == "none":
            return None
        return {"index": index, "noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


class Filled:
    """Every byte of a sample says which sample it is."""

    def __init__(self, size, sample_bytes, counter=None):
        self.size, self.sample_bytes, self.counter = size, sample_bytes, counter

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.counter:
            tally(self.counter)
        return torch.full((self.sample_bytes,), index % 251, dtype=torch.uint8)


plain = Noisy()
long = Noisy(size=10**6)
tiny = torch.arange(6)
megabytes = Filled(400, 2**20, counter="megabytes")
endless = Filled(10**9, 200_000, counter="endless")
forty = Filled(40, 10 * 2**20)


# Workers that die or hang.


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def leave():
    os._exit(7)


def interrupt():
    raise KeyboardInterrupt("from the dataset")


def hang():
    time.sleep(3600)


def hang_in_c():
    ctypes.PyDLL(None).sleep(3600)  # Keeps the GIL.


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def kill_template():
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def start_children(name):
    """A forked process and another program, which would both run for minutes."""
    if not (forked := os.fork()):
        time.sleep(300)
        os._exit(0)
    other = subprocess.Popen(["sleep", "300"])
    note(f"{name}.part").write_text(f"{forked} {other.pid}")
    note(f"{name}.part").rename(note(name))


def die_with_children():
    start_children("orphans")
    kill()


def hang_with_children():
    start_children("children")
    hang()


def once(trap):
    return Noisy(lambda: first_time(trap.__name__) and trap())


kill_once, segfault_once, leave_once = once(kill), once(segfault), once(leave)
hang_once, freeze_once, kill_template_once = once(hang), once(freeze), once(kill_template)
die_with_children_once, hang_with_children_once = once(die_with_children), once(hang_with_children)
kill_always, segfault_always, leave_always = Noisy(kill), Noisy(segfault), Noisy(leave)
interrupt_always, hang_always = Noisy(interrupt), Noisy(hang_in_c)


def wait_for_gate():
    tally("waiting")
    while not note("gate").exists():
        time.sleep(0.02)


gated = Noisy(wait_for_gate, at=range(1, 25))


class Held(Filled):
    """While the test says so, every sample but the first keeps its worker."""

    def __getitem__(self, index):
        while index and note("hold").exists():
            time.sleep(0.02)
        return super().__getitem__(index)


held = Held(100, 2**20 + 1)


class Gone(Filled):
    def __getitem__(self, index):
        if index == 21 and first_time("gone"):
            kill()
        return super().__getitem__(index)


kill_large_once = Gone(60, 2**19)


def values():
    return DataLoader(torch.arange(50_000) + note("changed").exists(), batch_size=100)


def sizes():
    return DataLoader(torch.arange(50_000), batch_size=64 if note("changed").exists() else 100)


def collated():
    factor = 2 if note("changed").exists() else 1
    return DataLoader(range(50_000), batch_size=100, collate_fn=lambda samples: factor * torch.tensor(samples))


def images():
    pixels = torch.rand(8, 3, 224, 224)
    return DataLoader(list(pixels.flip(1) if note("changed").exists() else pixels))


def unrepeatable():
    return DataLoader(range(4), collate_fn=lambda samples: {"index": samples, "noise": os.urandom(4)})


def scarce_forks():
    """While the test says so, forking fails as it does at a limit on processes or memory."""
    fork = os.fork

    def limited():
        if note("no-forks").exists():
            raise BlockingIOError(11, "Resource temporarily unavailable")
        return fork()

    os.fork = limited
    return Noisy()


def parent_of_children():
    start_children("import-children")
    return Noisy()


def never_loads():
    note("loading").touch()
    hang_in_c()


class OpenFile:
    def __init__(self):
        note("records").write_bytes(np.arange(20_000, dtype=np.int64).tobytes())
        self.file = note("records").open("rb", buffering=0)

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        self.file.seek(8 * index)
        os.sched_yield()
        return int.from_bytes(self.file.read(8), sys.byteorder)


def open_file():
    return OpenFile()


# User code that raises.

BAD = (3, 4, 50, 101, 198)


def fail():
    raise ValueError("this sample is broken")


def hang_up():
    raise ConnectionResetError("the store hung up")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


def fail_without_words():
    raise Unprintable


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class OnlyBatchFails(Noisy):
    def __getitems__(self, indices):
        if TRAP in indices:
            raise OSError("too many at once")
        return [self[index] for index in indices]


def picky_collate(samples):
    if any(sample["index"] == TRAP for sample in samples):
        raise TypeError("these do not go together")
    return default_collate(samples)


class Lazy(Mapping):
    """A batch whose own code runs only when it is read."""

    def __init__(self, samples):
        self.batch = default_collate(samples)

    def __getitem__(self, key):
        if TRAP in self.batch["index"]:
            raise RuntimeError("too late to load")
        return self.batch[key]

    def __iter__(self):
        return iter(self.batch)

    def __len__(self):
        return len(self.batch)


def skipping(dataset, **options):
    return Pipeline(dataset, on_error="skip", **options)


raises, raises_batched, exits = Noisy(fail), Batched(fail), Noisy(sys.exit)
raises_connection_error, raises_unprintable = Noisy(hang_up), Noisy(fail_without_words)
batch_fails = OnlyBatchFails()
bad_collate = Pipeline(Noisy(), collate_fn=picky_collate)
bad_lazy = Pipeline(Noisy(), collate_fn=Lazy)

skip_raises, skip_none = skipping(Noisy(fail, BAD)), skipping(Noisy(lambda: "none", BAD))
skip_batched_raises, skip_batched_none = skipping(Batched(fail, BAD)), skipping(Batched(lambda: "none", BAD))
skip_unprintable = skipping(Noisy(fail_without_words, BAD))
skip_batch_fails = skipping(OnlyBatchFails())
skip_runs = skipping(Noisy(fail, {*range(8, 21), *range(196, 200)}))
skip_long_run = skipping(Noisy(fail, range(40, 3000), size=4000))
skip_everything = skipping(Noisy(fail, range(SIZE)))
skip_by_chance = skipping(Noisy(lambda: random.random() < 0.3 and fail(), range(4), size=4))
skip_collate = skipping(Noisy(), collate_fn=picky_collate)
skip_unbatched = skipping(DataLoader(Noisy(fail, BAD), batch_size=None))
skip_measured = skipping(Noisy(fail, BAD), lengths=lambda sample: 1 + sample["index"] % 9)
