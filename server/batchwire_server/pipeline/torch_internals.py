"""All use of torch's internals: `get_worker_info()`, a loader's iterator, and where default collation stacks tensors.

Left alone in a worker, default collation takes fresh shared memory for every batch, which is slow and fills /dev/shm.
So do MONAI's and PyG's.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate, worker

from batchwire.wire.codec.arrays import is_channels_last

LOOP_METHODS = ("__iter__", "_get_iterator", "__len__", "_index_sampler")  # They decide a loop over a DataLoader.

_RESERVED_BYTES = 2**20  # From this size a tensor is worth stacking where it will be sent from.

Reserve = Callable[[int], memoryview | None]  # Gives memory of that size in the job's slot, if it can.


def set_worker_info(dataset: Any, seed: int) -> None:
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)


@contextmanager
def worker_dataset(dataset: Any) -> Iterator[None]:
    """Makes this `get_worker_info().dataset`, for a dataset that runs within a wrapper."""
    if (info := worker._worker_info) is not None:
        was_asked, worker._worker_info = LaneInfo.was_asked, copy.copy(info)
        LaneInfo.was_asked = was_asked
        object.__setattr__(worker._worker_info, "dataset", dataset)
    try:
        yield
    finally:
        worker._worker_info = info


class LaneInfo(worker.WorkerInfo):
    """A lane's `get_worker_info()`, which notes whether anyone has asked it which worker this is."""

    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers"):
            LaneInfo.was_asked = True
        return super().__getattribute__(name)


def swap_worker_info(info: Any) -> Any:
    """Returns the one before."""
    before, worker._worker_info = worker._worker_info, info
    return before


def fed_copy(loader: DataLoader[Any], feed: Callable[[], Iterator[Any]]) -> Any:
    """A copy of a subclass's instance, in which `feed` stands for the iterator that torch would make."""
    fed = type("Fed", (DataLoader,), {"_get_iterator": lambda _: feed()})
    twin: Any = object.__new__(type(type(loader).__name__, (type(loader), fed), {}))
    vars(twin).update(vars(loader), num_workers=0, persistent_workers=False, _iterator=None)
    return twin


def stack_in_plain_memory() -> None:
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _stack
    # Other libraries ask for it themselves. What user code sends to a process of its own is still shared on the way.
    torch.UntypedStorage._new_shared = classmethod(_plain_storage)  # type: ignore[assignment, method-assign]


def _plain_storage(cls: Any, size: int, *, device: Any = "cpu") -> Any:
    return cls(size, device=device)


def collate_into(reserve: Reserve, samples: Any) -> Any:
    """As `default_collate`. The result goes straight to the encoder, since reserved memory is soon reused."""

    def stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any) -> Any:
        first = batch[0]
        is_large = _is_plain(first) and (size := len(batch) * first.nbytes) >= _RESERVED_BYTES
        is_even = is_large and all(
            _is_plain(one) and (one.dtype, one.shape) == (first.dtype, first.shape) for one in batch
        )
        if not is_even or (memory := reserve(size)) is None:
            return _stack(batch, collate_fn_map=collate_fn_map)
        return torch.stack(list(batch), out=torch.frombuffer(memory, dtype=first.dtype).view(len(batch), *first.shape))

    functions = collate.default_collate_fn_map
    is_stock = functions[torch.Tensor] is _stack
    return collate.collate(samples, collate_fn_map={**functions, torch.Tensor: stack} if is_stock else functions)


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    info, worker._worker_info = worker._worker_info, None
    try:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    finally:
        worker._worker_info = info


def _is_plain(one: Any) -> bool:
    is_dense = type(one) is torch.Tensor and one.is_cpu and one.layout is torch.strided
    # torch.stack keeps the order of channels-last samples, which it cannot in memory that is given to it.
    return is_dense and not (one.is_nested or one.is_quantized or one.requires_grad or is_channels_last(one))
