"""Collation of preferences, as TRL's DPO loss takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchwire_server.collate.padding import PadCollate

SIDES = ("chosen_", "rejected_")


class PairCollate:
    """A collate function that gives two rows a sample: all the chosen answers, and then all the rejected ones."""

    def __init__(self, pad_value: int) -> None:
        self._pad = PadCollate(pad_value=pad_value)

    def __call__(self, batch: Sequence[Mapping[str, Any]]) -> Any:
        fields = ("input_ids", "completion_mask")
        return self._pad([{name: sample[side + name] for name in fields} for side in SIDES for sample in batch])
