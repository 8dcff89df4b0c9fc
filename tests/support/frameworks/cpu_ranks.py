"""Lets an older Trainer resume on several CPU ranks. It loads the optimizer onto "cpu:0", which torch does not know."""

import torch

torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)
