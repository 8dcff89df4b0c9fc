"""Small data for language models and for the Trainer's defaults."""

import torch
from torch.utils.data import DataLoader

from batchwire_server import PadCollate, Pipeline


def rows(count, length=None):
    """Of several lengths, unless one is given."""
    ids = [[1 + (7 * row + 3 * at) % 63 for at in range(length or 3 + row * 5 % 9)] for row in range(count)]
    return [{"input_ids": one, "labels": one} for one in ids]


collate = PadCollate()
even = DataLoader(rows(21, 8), batch_size=4, collate_fn=collate)
ragged = Pipeline(rows(21), collate_fn=collate)
bare = [{"x": torch.full((3,), index / 20), "labels": index % 3, "index": index} for index in range(20)]
seeded = DataLoader(bare, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(5))
