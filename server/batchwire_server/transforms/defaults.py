"""The defaults of a pipeline that is made from others, by packing or mixing."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.pipeline.defaults import LoaderSettings
from batchwire_server.pipeline.definition import Pipeline, has_lanes, is_streamed
from batchwire_server.sampling.resolve import Defaults

logger = logging.getLogger(__name__)


def inherit_defaults(result: Pipeline, sources: Mapping[str, Pipeline]) -> Pipeline:
    """Gives `result` those of the first source that has a `DataLoader`. Messages name the sources by their keys."""
    settings = {name: _settings(name, one, result) for name, one in sources.items() if one.defaults.from_loader}
    if not settings:
        return result
    (first_name, first), *others = settings.items()
    for name, other in others:
        if other != first:
            logger.warning("The defaults are those of %s, %s, and not those of %s, %s.", first_name, first, name, other)
    # An iterable part of a mix keeps lanes of its own, and only they may run its worker_init_fn.
    held = [one.defaults for one in sources.values() if has_lanes(result.dataset) or not has_lanes(one.dataset)]
    hooks = tuple(hook for defaults in held for hook in defaults.init_hooks)
    loaders = tuple(loader for defaults in held for loader in defaults.subclassed)
    unbatched, unset = first["batch_size"] is None, sources[first_name].defaults.unset
    result.defaults = LoaderSettings(**first, unset=unset, unbatched=unbatched, init_hooks=hooks, subclassed=loaders)
    if has_lanes(result.dataset):
        result.defaults = replace(result.defaults, workers=held[0].workers, keeps_dataset=held[0].keeps_dataset)
    return result


def _settings(name: str, source: Pipeline, result: Pipeline) -> dict[str, Any]:
    own: LoaderSettings | Defaults = source.defaults
    if not is_streamed(source.dataset):
        own = source.defaults.as_data(len(source.dataset))
    if isinstance(own, Defaults) and own.sampler is not None:
        # Leaving it out instead would, for one, bring a held-out split into training.
        raise SettingsError(
            f"The DataLoader of {name} draws with the sampler {own.sampler.name}, which cannot be kept when its "
            "samples are packed or mixed. Choose them with torch's Subset, or pass the loader's dataset to use all."
        )
    # Only the source's own collate is known to take a single sample.
    batch_size = None if own.unbatched and result.collate_fn is source.collate_fn else own.batch_size or 1
    seed = source.defaults.default_seed() % 2**64
    return {"batch_size": batch_size, "shuffle": own.shuffle, "drop_last": own.drop_last, "seed": seed}
