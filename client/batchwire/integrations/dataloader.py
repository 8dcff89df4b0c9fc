"""The `DataLoader` attributes that training frameworks reach for.

A `RemoteLoader` is no `DataLoader` subclass, since Accelerate would shard one a second time.

Accelerate's `skip_first_batches`, which the Hugging Face `Trainer` resumes with, builds a real `DataLoader` from these
attributes and drops the first entries of `batch_sampler`. So `batch_sampler` yields tickets, which cost nothing to
drop, and `dataset` exchanges each ticket that is left for its batch.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from batchwire.errors import SettingsError
from batchwire.integrations.accelerate import Prepared
from batchwire.integrations.lightning import FitLoop

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

_NO_SAMPLES = (
    "A RemoteLoader holds whole batches, already sharded, and no samples to index or to wrap in a DataLoader. "
    "Loop over the loader itself, or look at a batch with peek(). To pass it to the Hugging Face Trainer as a "
    "dataset, use batchwire.huggingface.RemoteTrainer."
)


class DataLoaderAttributes(Prepared):
    """The base class of `RemoteLoader`. Its views are made on demand, so that they form no reference cycle."""

    num_workers = 0
    prefetch_factor = None

    @property
    def dataset(self: Any) -> "DatasetView":
        """Has a `len()`: the number of samples served."""
        return DatasetView(self)

    @property
    def sampler(self: Any) -> "SamplerView":
        """Has `set_epoch`, as a `DistributedSampler` does."""
        return SamplerView(self)

    @property
    def batch_sampler(self: Any) -> "Tickets":
        return Tickets(self)

    @property
    def generator(self) -> torch.Generator:
        # Without one, a DataLoader draws from the global generator, and a resumed run's dropout would differ.
        return torch.Generator()

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        """The server has collated already."""
        return batch

    def __getitems__(self, indices: object) -> NoReturn:
        raise SettingsError(_NO_SAMPLES)


class SamplerView:
    """A loader's `sampler`, which only sets the epoch."""

    def __init__(self, loader: "RemoteLoader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        if fit := FitLoop.calling():
            self._loader._lightning_epoch(epoch, fit)
        else:
            self._loader.set_epoch(epoch)


class _Iteration:
    """One loop, which begins at the step of the first ticket that is handed in."""

    def __init__(self, loader: "RemoteLoader") -> None:
        self._loader = loader
        self._batches: Generator[Any] | None = None
        self._due = 0

    def at(self, step: int) -> Generator[Any]:
        if self._batches is None:
            self._batches = self._loader._loop_from(step)
        elif step != self._due:
            raise SettingsError(
                f"Step {self._due} was due, and step {step} was asked for. A RemoteLoader shards itself, so pass "
                "neither it nor the result of skip_first_batches to anything that shards a DataLoader."
            )
        self._due = step + 1
        return self._batches

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()


class Tickets(SamplerView):
    """A loader's `batch_sampler`: one placeholder a step, which `DatasetView` exchanges for the batch."""

    @property
    def sampler(self) -> SamplerView:
        return self._loader.sampler

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[tuple[_Iteration, int]]]:
        iteration, steps = _Iteration(self._loader), len(self)
        try:
            for step in range(steps):
                yield [(iteration, step)]
            next(iteration.at(steps), None)  # Ends the epoch, also where every batch was skipped.
        finally:
            iteration.close()


class DatasetView:
    """A loader's `dataset`, which has a length and no samples."""

    def __init__(self, loader: "RemoteLoader") -> None:
        self._loader = loader

    def __len__(self) -> int:
        return self._loader._size()

    def __getitem__(self, index: object) -> NoReturn:
        raise SettingsError(_NO_SAMPLES)

    def __getitems__(self, tickets: list[Any]) -> Any:
        match tickets:
            case [(_Iteration() as iteration, step)]:
                return next(iteration.at(step))
        raise SettingsError(_NO_SAMPLES)
