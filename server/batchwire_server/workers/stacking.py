"""Keeping torch's default collation out of shared memory.

In a worker it would take a fresh block for every batch, which is slow and fills /dev/shm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate, worker


def stack_in_plain_memory() -> None:
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    info, worker._worker_info = worker._worker_info, None
    try:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    finally:
        worker._worker_info = info
