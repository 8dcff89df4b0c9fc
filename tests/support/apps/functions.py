"""Served functions whose batches show their arguments. Tests copy this file, so that they can edit it."""

import os
import time

from torch.utils.data import DataLoader

import batchwire

EDITION = "first"


def _echo(told, count=6, batch_size=2):
    return DataLoader([f"{EDITION} {told} #{index}" for index in range(count)], batch_size=batch_size)


def pair(key, size=2, rate=1.0, extra=None, gate=""):
    """Its build waits for the file `gate`."""
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
    return {"train": _echo(repr((rate, extra)), batch_size=size), "val": _echo(f"val {len(key)}", count=2 * size)}


def needy(count):
    return _echo("needy", count)


@batchwire.offload
def scripted(args):
    return _echo(repr(args.crop)), _echo("val")
