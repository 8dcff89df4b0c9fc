"""Batches that are filled with their step's number, for the tests of delivery to a device."""

import torch

STEPS = 48


def numbered(indices):
    """A large tensor and two small ones, all filled with the step's number."""
    step = indices[0]
    return torch.full((2**19,), step, dtype=torch.int32), torch.full((4, 50), step), torch.full((3,), float(step))
