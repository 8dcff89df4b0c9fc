"""Carries the settings of served `DataLoader`s over to a dataset that is made from theirs, by packing or mixing."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

from batchwire.errors import SettingsError
from batchwire_server.pipeline.defaults import sampling_defaults
from batchwire_server.pipeline.definition import Pipeline

logger = logging.getLogger(__name__)


def with_loader_settings(dataset: Any, collate_fn: Any, sources: Mapping[str, Pipeline]) -> Any:
    """`dataset`, inside a `DataLoader` if any source has one. The keys of `sources` stand for them in messages."""
    loaders = {name: source.loader for name, source in sources.items() if source.loader is not None}
    if not loaders:
        return dataset
    settings = {name: _settings(name, sources[name], collate_fn) for name in loaders}
    (first_name, first), *others = settings.items()
    for name, other in others:
        if other != first:
            logger.warning("The defaults are those of %s, %s, and not those of %s, %s.", first_name, first, name, other)
    hooks = [(loader.worker_init_fn, loader.dataset) for loader in loaders.values() if loader.worker_init_fn]
    return DataLoader(
        dataset,
        batch_size=first["batch_size"],
        shuffle=first["shuffle"],
        drop_last=first["drop_last"],
        generator=torch.Generator().manual_seed(first["seed"]),
        collate_fn=collate_fn,
        worker_init_fn=partial(_start_worker, hooks) if hooks else None,
    )


def _settings(name: str, source: Pipeline, collate_fn: Any) -> dict[str, Any]:
    defaults = sampling_defaults(source, frozenset(), False)
    if defaults.sampler is not None:
        # Leaving it out instead would, for one, bring a held-out split into training.
        raise SettingsError(
            f"The DataLoader of {name} draws with the sampler {defaults.sampler.name}, which cannot be kept when its "
            "samples are packed or mixed. Choose them with torch's Subset, or pass the loader's dataset to use all."
        )
    # Only the source's own collate is known to take a single sample.
    unbatched = defaults.unbatched and collate_fn is source.collate_fn
    batch_size = None if unbatched else defaults.batch_size or 1
    return {
        "batch_size": batch_size,
        "shuffle": defaults.shuffle,
        "drop_last": defaults.drop_last,
        "seed": defaults.seed,
    }


def _start_worker(hooks: list[tuple[Callable[[int], None], Any]], worker_id: int) -> None:
    """Each hook finds its own dataset in `get_worker_info()`."""
    outer = torch_worker.get_worker_info()
    assert outer is not None
    try:
        for hook, dataset in hooks:
            torch_worker._worker_info = torch_worker.WorkerInfo(
                id=outer.id, num_workers=outer.num_workers, seed=outer.seed, dataset=dataset
            )
            hook(worker_id)
    finally:
        torch_worker._worker_info = outer
