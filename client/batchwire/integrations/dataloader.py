"""The `DataLoader` attributes that training frameworks reach for.

A `RemoteLoader` is no `DataLoader` subclass, since Accelerate would shard one a second time.

Accelerate's `skip_first_batches`, which the Hugging Face `Trainer` resumes with, builds a real `DataLoader` from these
attributes and drops the first entries of `batch_sampler`. So `batch_sampler` yields tickets, which cost nothing to
drop, and `dataset` exchanges each ticket that is left for its batch.
"""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from batchwire.errors import SettingsError
from batchwire.integrations.accelerate import Prepared
from batchwire.integrations.assignments import GuardedLoader, refuse_change
from batchwire.integrations.lightning import FitLoop
from batchwire.streams.attributes import dataset_attribute
from batchwire.wire.batching import rank_draws
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

_NO_SAMPLES = (
    "A RemoteLoader holds whole batches, already sharded, and no samples to index or to wrap in a DataLoader. "
    "Loop over the loader itself, or look at a batch with peek(). To pass it to the Hugging Face Trainer as a "
    "dataset, use batchwire.huggingface.RemoteTrainer."
)


def refuse_length(loader: "RemoteLoader", name: str) -> NoReturn:
    """For a streamed dataset. `name` is what `len()` was asked of."""
    advice = "Pass steps_per_epoch= to give the loader one." if loader._count is None else "len(loader) is known."
    raise TypeError(f"{name} has no len(): {loader._remote.dataset!r} is not counted before it is read. {advice}")


class _DropLast:
    """A loader's `drop_last`. Unlike a property, it gives way to an attribute that a subclass keeps of that name."""

    def __get__(self, loader: Any, kind: object = None) -> Any:
        if loader is None:
            return self
        sampling = loader._sampling
        if sampling.drop_last is not None:
            return sampling.drop_last
        served = loader._info()["defaults"]["drop_last"]
        if served and isinstance(sampling.sampler, str):  # It may be a batch sampler, which the default is not for.
            return loader._remote.layout(sampling, Cursor()).cursor.cut.drop_last
        return served


class DataLoaderAttributes(GuardedLoader, Prepared):
    """The base class of `RemoteLoader`. Its views are made on demand, so that they form no reference cycle."""

    num_workers = 0
    prefetch_factor = None
    drop_last = _DropLast()

    @property
    def dataset(self: Any) -> "DatasetView":
        """Has a `len()`, the number of samples served, and the attributes that the server exposes."""
        return DatasetView(self)

    @property
    def sampler(self: Any) -> "SamplerView":
        """Has a `len()` and `set_epoch`, as a `DistributedSampler` does."""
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


class _View:
    """A stand-in for a part of a `DataLoader` that is on the server, where an assignment cannot reach it."""

    _name: str
    _loader: "RemoteLoader"

    def __init__(self, loader: "RemoteLoader") -> None:
        vars(self)["_loader"] = loader

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        if name == "epoch":
            refuse_change(f"loader.{self._name}.epoch", "To name the next epoch, call loader.set_epoch(n).")
        refuse_change(f"loader.{self._name}.{name}")


class SamplerView(_View):
    """A loader's `sampler`, which counts this rank's samples and sets the epoch."""

    _name = "sampler"

    def __len__(self) -> int:
        """In the running epoch, or else the next. As in torch, samples that `drop_last` drops count too."""
        loader = self._loader
        if loader._count is not None:
            if not loader.drop_last or loader.batch_size is None or loader._sampling.max_tokens is not None:
                raise TypeError("With steps_per_epoch, loader.sampler has a len() only with batch_size and drop_last.")
            return loader._count.steps * loader.batch_size
        base = loader._progress.base
        cursor = base if loader._running and base.cut else loader._upcoming().cursor
        if cursor.place is not None:
            refuse_length(loader, "loader.sampler")
        assert cursor.draws is not None and cursor.cut is not None
        sampling = loader._ranked()
        return rank_draws(cursor.draws, replace(cursor.cut, drop_last=False), sampling.rank, sampling.even_batches)

    def __bool__(self) -> bool:
        return True  # `if loader.sampler:` must need neither the server nor the rank.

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

    _name = "batch_sampler"

    @property
    def sampler(self) -> SamplerView:
        return self._loader.sampler

    @property
    def batch_size(self) -> int:
        """Lightning's DeepSpeed strategy reads this."""
        if (size := self._loader.batch_size) is None:
            raise AttributeError(
                "loader.batch_sampler has no batch_size, since a token budget or a batch sampler decides. Under "
                "Lightning's DeepSpeed strategy, pass DeepSpeedStrategy(logging_batch_size_per_gpu=...)."
            )
        return size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[tuple[_Iteration, int]]]:
        iteration, steps = _Iteration(self._loader), self._loader._length()
        try:
            # A stream's tickets never run out: its loop ends when one of them finds no batch.
            for step in itertools.count() if steps is None else range(steps):
                yield [(iteration, step)]
            next(iteration.at(steps or 0), None)  # Ends the epoch, also where every batch was skipped.
        finally:
            iteration.close()


class DatasetView(_View):
    """A loader's `dataset`, which has a length and the exposed attributes, and no samples."""

    _name = "dataset"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle, copy and frameworks probe for these, perhaps with no server.
            raise AttributeError(f"loader.dataset has no attribute {name!r}, and expose takes only public ones.")
        if name == "set_epoch":
            # It cannot stand for loader.set_epoch: a script that gave it epoch // 10 would repeat one order ten times.
            raise AttributeError(
                "loader.dataset has no set_epoch: the server calls the dataset's own with the loader's epoch. "
                "Leave the call out, or call loader.set_epoch(n)."
            )
        return dataset_attribute(self._loader._remote, name)

    def __len__(self) -> int:
        size: int | None = self._loader._info()["size"]
        return refuse_length(self._loader, "loader.dataset") if size is None else size

    def __getitem__(self, index: object) -> NoReturn:
        raise SettingsError(_NO_SAMPLES)

    def __getitems__(self, tickets: list[Any]) -> Any:
        match tickets:
            case [(_Iteration() as iteration, step)]:
                return next(iteration.at(step))
        raise SettingsError(_NO_SAMPLES)
