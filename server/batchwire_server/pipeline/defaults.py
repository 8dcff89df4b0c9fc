"""The settings that a pipeline takes from a `DataLoader`, and which trainers get unless they ask for others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from batchwire.wire.samplers import generator_seed, sampler_spec
from batchwire.wire.settings import SamplerSpec
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.sampling.samplers import Sampler, checked_sampler, plain_sampler


@dataclass(frozen=True, kw_only=True, eq=False)
class LoaderSettings:
    """A pipeline's order, batching and worker set-up."""

    from_loader: bool = True  # False for a bare dataset, which has no say in a mix.
    loader: Any = None  # The user's own, where the pipeline's batches are meant to be its batches.
    subclassed: tuple[DataLoader[Any], ...] = ()  # Those of a subclass, whose own `__iter__` must prove harmless.
    sampler: Any = None  # A sampler or batch sampler. Without one, `shuffle` decides the order.
    shuffle: bool = False
    batch_size: int | None = 1  # None with a batch sampler, and where unbatched.
    drop_last: bool = False
    unbatched: bool = False  # A DataLoader with batch_size=None.
    generator: Any = None
    seed: int | None = None  # Default: the sampler's or the generator's, or 0.
    unset: tuple[str, ...] = ("batch_size", "shuffle", "seed")  # What the served code left to the trainer.
    init_hooks: tuple[tuple[Callable[[int], None], Any], ...] = ()  # Each `worker_init_fn`, and its own dataset.
    has_local_options: bool = False  # num_workers or pin_memory, which mean nothing on a server.
    workers: int = 0  # num_workers, which gives an iterable dataset its lanes.
    keeps_dataset: bool = True  # Each epoch loops over the same copy of the dataset, and not over a fresh one.

    @classmethod
    def of(cls, loader: DataLoader[Any], own: Any) -> Self:
        """`own` is what the user loops over: `loader`, or a wrapper of it."""
        batches = loader.batch_sampler
        stock = batches if type(batches) is BatchSampler else None
        sampler: Any = loader.sampler if batches is None else batches if stock is None else stock.sampler
        sizes: Any = stock
        if isinstance(loader.dataset, IterableDataset):  # Its samplers only count, whatever their class.
            sampler, sizes = None, loader
        is_seeded = any(seed is not None for seed in (_sampler_seed(sampler), generator_seed(loader)))
        return cls(
            loader=own,
            subclassed=() if type(loader) is DataLoader else (loader,),
            sampler=sampler,
            batch_size=None if sizes is None else sizes.batch_size,
            drop_last=sizes is not None and sizes.drop_last,
            unbatched=batches is None,
            generator=loader.generator,
            unset=() if is_seeded else ("seed",),
            init_hooks=() if loader.worker_init_fn is None else ((loader.worker_init_fn, loader.dataset),),
            has_local_options=bool(loader.num_workers or loader.pin_memory),
            workers=loader.num_workers,
            keeps_dataset=not loader.num_workers or loader.persistent_workers,
        )

    def default_seed(self) -> int:
        seeds = self.seed, _sampler_seed(self.sampler), generator_seed(self), 0
        return next(seed for seed in seeds if seed is not None)

    def of_iterable(self) -> Defaults:
        """An iterable dataset decides its own order, so `shuffle` is never left to the trainer."""
        return replace(self.as_data(0), unset=tuple(name for name in self.unset if name != "shuffle"))

    def as_data(self, size: int, list_keys: bool = False) -> Defaults:
        """For a dataset of this size. `list_keys` says that an unbatched loader's sampler yields lists."""
        sampler = plain_sampler(size, self.shuffle)
        if self.sampler is not None:
            sampler = as_sampler(self.sampler, size, None, list_keys if self.unbatched else self.batch_size is None)
        plain = {plain_sampler(size, shuffle).name: shuffle for shuffle in (False, True)}
        return Defaults(
            size=size,
            batch_size=self.batch_size,
            unbatched=self.unbatched,
            drop_last=self.drop_last,
            shuffle=plain.get(sampler.name, False),
            seed=self.default_seed(),
            unset=self.unset,
            sampler=None if sampler.name in plain else sampler,
        )


def _sampler_seed(sampler: Any) -> int | None:
    return sampler.seed if isinstance(sampler, DistributedSampler) else generator_seed(sampler)


def as_sampler(source: Any, size: int, served_as: str | None, batched: bool) -> Sampler:
    if type(source) is DistributedSampler:
        # Ranks are dealt their batches later. Keeping this sampler's share too would shard the data twice.
        covered = len(source.dataset)  # type: ignore[arg-type]
        return checked_sampler(SamplerSpec(kind="random" if source.shuffle else "sequential", size=covered), size)
    if (spec := sampler_spec(source)) is not None:
        return checked_sampler(spec, size)
    return Sampler("user", f"user({served_as or type(source).__name__})", served_as=served_as, batched=batched)
