"""torch's own samplers, and lists of indices, as data."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from batchwire.errors import SettingsError
from batchwire.wire.settings import SamplerSpec, pack_numbers


def sampler_spec(sampler: Any) -> SamplerSpec | None:
    """`None` for any other class, subclasses included: their code decides the order, and code does not travel."""
    kind = type(sampler)
    if kind is SequentialSampler:
        return SamplerSpec(kind="sequential", size=len(sampler.data_source))
    if kind is RandomSampler:
        return SamplerSpec(
            kind="random",
            size=len(sampler.data_source),
            num_samples=sampler.num_samples,
            replacement=sampler.replacement,
        )
    if kind is SubsetRandomSampler:
        return SamplerSpec(
            kind="subset", indices=pack_numbers(_integers(sampler.indices, "SubsetRandomSampler"), "<i8")
        )
    if kind is WeightedRandomSampler:
        return SamplerSpec(
            kind="weighted",
            weights=pack_numbers(_on_cpu(sampler.weights), "<f8"),
            num_samples=sampler.num_samples,
            replacement=sampler.replacement,
        )
    return None


def indices_spec(indices: Any) -> SamplerSpec | None:
    """For a list, tuple, range, array or tensor of indices, which are taken in order. `None` for anything else."""
    if type(indices) is range:
        return SamplerSpec(kind="sequential", index_range=(indices.start, indices.stop, indices.step))
    if type(indices) in (list, tuple) or isinstance(indices, np.ndarray | torch.Tensor):
        return SamplerSpec(kind="sequential", index_list=pack_numbers(_integers(indices, "sampler="), "<i8"))
    return None


def generator_seed(owner: Any) -> int | None:
    """The seed of a sampler's or a `DataLoader`'s generator, if it has one."""
    generator = getattr(owner, "generator", None)
    return generator.initial_seed() if isinstance(generator, torch.Generator) else None


def _integers(indices: Any, owner: str) -> Any:
    """A cast would quietly turn floats, digits or a boolean mask into other samples."""
    try:
        values = np.asarray(_on_cpu(indices))
    except ValueError:
        values = np.empty(len(indices), object)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise SettingsError(
            f"{owner} needs a flat sequence of integer indices, "
            f"and this {type(indices).__name__} has dtype {values.dtype} and shape {values.shape}."
        )
    if values.size and values.max() >= 2**63:  # It would wrap round, and count from the end.
        raise SettingsError(f"{owner} holds index {values.max()}, which no dataset has.")
    return values


def _on_cpu(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
