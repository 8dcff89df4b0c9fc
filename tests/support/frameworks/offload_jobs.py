"""Jobs that run the offloading examples as they are, and record what their models are trained on."""

import argparse
import hashlib
import os
import runpy
import sys
import warnings
from typing import NamedTuple

import lightning  # noqa: F401  (Imported once, for all ranks.)
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models

import batchwire
from tests.support.frameworks.launcher import EXAMPLES

_kept = []


class Run(NamedTuple):
    batches: list  # A digest of each one that was trained on.
    labels: list
    weights: list
    local_loaders: int


def tiny(_, num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, num_classes))


def script(name, url, *arguments):
    os.environ.update(BATCHWIRE_URL=url, CUDA_VISIBLE_DEVICES="")
    batches, labels, layers, made = [], [], {}, []
    loss, construct = nn.functional.cross_entropy, DataLoader.__init__

    def watch(layer, inputs):
        layers[layer] = None
        if isinstance(layer, nn.Conv2d) and torch.is_grad_enabled():
            batches.append(hashlib.sha256(inputs[0].numpy().tobytes()).hexdigest())

    nn.modules.module.register_module_forward_pre_hook(watch)
    nn.functional.cross_entropy = lambda scores, wanted: labels.append(wanted.tolist()) or loss(scores, wanted)
    DataLoader.__init__ = lambda *given, **options: made.append(1) or construct(*given, **options)
    models.get_model = tiny
    sys.argv[1:] = map(str, arguments)
    _kept.append(runpy.run_path(str(EXAMPLES / name), run_name="__main__"))
    weights = [one.tolist() for layer in layers for one in layer.parameters(recurse=False)]
    return Run(batches, labels, weights, len(made))


def agreement(url, root):
    """The warnings of a call whose ranks differ in what it reads."""
    os.environ["BATCHWIRE_URL"] = url
    dist.init_process_group("gloo")
    make = batchwire.offload(name="make_loaders")(lambda args: None)
    flags = {"data": str(root), "size": 8, "batch_size": 3, "workers": 0, "seed": 0, "distributed": not dist.get_rank()}
    with warnings.catch_warnings(record=True) as caught:
        make(argparse.Namespace(**flags))
    dist.barrier()
    return [str(one.message) for one in caught]
