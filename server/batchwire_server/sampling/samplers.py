"""Samplers as data: checked against the dataset, and named for checkpoints."""

import threading
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire.wire.settings import SamplerSpec, unpack_numbers
from batchwire_server.sampling import orders
from batchwire_server.sampling.keys import Indices, derive_key, digest
from batchwire_server.sampling.mixing import MixOrder
from batchwire_server.sampling.recipes import Recipe
from batchwire_server.sampling.runs import Run, RunOrder, read_run, split_history
from batchwire_server.sampling.streams.facts import Schedule


@dataclass(frozen=True, eq=False)
class Sampler:
    """The description of an order, from which each epoch's is built."""

    kind: Literal["sequential", "listed", "random", "subset", "weighted", "balanced", "mix", "user"]
    name: str  # Checkpoints store it and compare it, so its form cannot change.
    draws: int = 0
    size: int = 0
    replacement: bool = False
    values: NDArray[Any] | None = None  # Listed or a subset's indices, or the weights of samples.
    span: range | None = None  # Listed indices that are a range.
    parts: tuple[int, ...] = ()  # The sizes of a mix's parts,
    weights: tuple[float, ...] = ()  # and their first weights.
    shuffled: bool = True
    served_as: str | None = None  # A user's sampler: its key in `Pipeline.samplers`, or None for the DataLoader's.
    batched: bool = False  # A user's sampler that yields whole batches.
    run: Run | None = None  # Where weights or sources change on the way.


class Decoded(str):
    """A spec's numbers that have been read already. The text is only their name, so the spec is quick to compare."""

    values: NDArray[Any]

    def __init__(self, _: str) -> None:
        self.lock = threading.Lock()


_checked = WeakValueDictionary[tuple[SamplerSpec, int], Sampler]()


def plain_sampler(size: int, shuffle: bool) -> Sampler:
    return checked_sampler(SamplerSpec(kind="random" if shuffle else "sequential"), size)


def mix_sampler(
    sizes: tuple[int, ...],
    weights: tuple[float, ...],
    epoch_size: int,
    shuffle: bool,
    later: Schedule = (),
    names: tuple[str, ...] = (),
) -> Sampler:
    recipe = Recipe(sizes, ((0, weights), *later), epoch_size, shuffle, names)
    run = Run.begin(recipe) if later else None
    return Sampler("mix", recipe.text, epoch_size, parts=sizes, weights=weights, shuffled=shuffle, run=run)


def continued(sampler: Sampler, saved: str | None) -> Sampler:
    """The sampler with the history that a cursor holds for it, if any."""
    if saved is None or saved == sampler.name or split_history(saved)[0] != sampler.name:
        return sampler
    return sampler if (run := read_run(saved)) is None else replace(sampler, name=saved, run=run)


def checked_sampler(spec: SamplerSpec, dataset_size: int) -> Sampler:
    """Many numbers are checked once, for all the ranks that send them."""
    given = [numbers for numbers in (spec.weights, spec.indices, spec.index_list) if numbers is not None]
    if len(given) != 1 or not isinstance(given[0], Decoded):
        return _check(spec, dataset_size)
    with given[0].lock:
        if (sampler := _checked.get((spec, dataset_size))) is None:
            _checked[spec, dataset_size] = sampler = _check(spec, dataset_size)
    return sampler


def _numbers(name: str, given: list[int] | list[float] | str | None, dtype: str) -> NDArray[Any]:
    return given.values if isinstance(given, Decoded) else unpack_numbers(name, given, dtype)


def _check(spec: SamplerSpec, dataset_size: int) -> Sampler:
    if spec.lists_indices:
        return _listed(spec, dataset_size)
    if spec.kind == "subset":
        indices = _numbers("indices", spec.indices, "<i8")
        check_indices(indices, dataset_size, "The subset")
        name = f"subset(size={len(indices)}, indices={digest(indices)})"
        return Sampler("subset", name, len(indices), values=indices)
    if spec.kind == "weighted":
        return _weighted(spec, dataset_size)
    size = dataset_size if spec.size is None else spec.size
    if size > dataset_size:
        raise SettingsError(f"The sampler draws from {size:,} samples, but the dataset has {dataset_size:,}.")
    if spec.kind == "sequential":
        return Sampler("sequential", f"sequential(size={size})", size, shuffled=False)
    draws = size if spec.num_samples is None else spec.num_samples
    if draws and not size:
        raise SettingsError(f"The sampler cannot draw {draws:,} samples from none.")
    name = f"random(size={size}, num_samples={draws}, replacement={spec.replacement})"
    return Sampler("random", name, draws, size, spec.replacement)


def _listed(spec: SamplerSpec, size: int) -> Sampler:
    """A negative index counts from the end, as it does in a local dataset."""
    if spec.index_range is not None:
        span = range(*spec.index_range)
        check_indices(np.array([*span[:1], *span[-1:]], np.int64), size, "The sampler's range", lowest=-size)
        return Sampler("listed", f"listed({span})", len(span), size, span=span, shuffled=False)
    indices = _numbers("index_list", spec.index_list, "<i8")
    check_indices(indices, size, "The sampler's list", lowest=-size)
    name = f"listed(size={len(indices)}, indices={digest(indices)})"
    values = indices % size if indices.min(initial=0) < 0 else indices
    return Sampler("listed", name, len(indices), values=values, shuffled=False)


def _weighted(spec: SamplerSpec, dataset_size: int) -> Sampler:
    weights = _numbers("weights", spec.weights, "<f8")
    if len(weights) != dataset_size:
        raise SettingsError(
            f"The sampler has {len(weights):,} weights, but the dataset has {dataset_size:,} samples. "
            'Give one weight per sample, not per class, or use sampler="balanced".'
        )
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise SettingsError(f"Weight {bad[0]} is {weights[bad[0]]}. Weights must be finite and not negative.")
    draws, positive = spec.num_samples or dataset_size, np.count_nonzero(weights)
    if not positive or (draws > positive and not spec.replacement):
        raise SettingsError(
            f"The sampler cannot draw {draws:,} samples with replacement={spec.replacement}: "
            f"{positive:,} weights are above zero."
        )
    name = f"weighted(weights={digest(weights)}, num_samples={draws}, replacement={spec.replacement})"
    return Sampler("weighted", name, draws, replacement=spec.replacement, values=weights)


def check_indices(indices: Indices, size: int, owner: str, lowest: int = 0) -> None:
    if (bad := indices[(indices < lowest) | (indices >= size)]).size:
        raise SettingsError(f"{owner} holds index {bad[0]}, but the dataset has {size:,} samples.")


def build_order(
    sampler: Sampler, seed: int, epoch: int, table: orders.Classes | orders.Totals | None = None
) -> orders.Order:
    """The order of any sampler but a user's. `table` is what its epochs share, which `"balanced"` needs."""
    if (run := sampler.run) is not None and (run.recipe.is_mix or epoch == run.history.epoch):
        return RunOrder(run, seed, epoch)
    key = derive_key("order", seed, epoch)
    if sampler.kind == "sequential":
        return orders.Sequential(sampler.draws)
    if sampler.kind == "random":
        return (orders.Replaced if sampler.replacement else orders.Shuffled)(sampler.draws, key, sampler.size)
    if sampler.kind == "balanced":
        assert isinstance(table, orders.Classes)
        return orders.Balanced(table, key)
    if sampler.kind == "mix":
        weights = list(sampler.weights)
        return MixOrder(sampler.parts, weights, sampler.draws, seed=seed, epoch=epoch, shuffle=sampler.shuffled)
    if sampler.span is not None:
        return orders.Ranged(sampler.span, sampler.size)
    assert sampler.values is not None
    if sampler.kind == "listed":
        return orders.Listed(sampler.values)
    if sampler.kind == "subset":
        return orders.Subset(sampler.values, key)
    if sampler.replacement:
        totals = table if isinstance(table, orders.Totals) else orders.Totals(sampler.values)
        return orders.Weighted(totals, sampler.draws, key)
    return orders.weighted_without_replacement(sampler.values, sampler.draws, key)
