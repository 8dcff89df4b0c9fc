"""The sampling defaults that a pipeline, and a `DataLoader` within it, lend to trainers."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from batchwire.errors import SettingsError
from batchwire.wire.samplers import generator_seed, sampler_spec
from batchwire.wire.settings import SamplerSpec
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.sampling.samplers import Sampler, checked_sampler, plain_sampler
from batchwire_server.transforms.mixture import Mixture


def sampling_defaults(pipeline: Pipeline, batched_names: frozenset[str], list_keys: bool) -> Defaults:
    """`batched_names` are those of the pipeline's own samplers that yield lists; `list_keys`, its loader's."""
    dataset, loader = pipeline.dataset, pipeline.loader
    size = len(dataset)
    named = {name: _as_sampler(value, size, name, name in batched_names) for name, value in pipeline.samplers.items()}
    if pipeline.labels is not None:
        named["balanced"] = Sampler("balanced", f"balanced(size={size})", size)
    mix = (tuple(dataset.sizes), tuple(dataset.weights), dataset.epoch_size) if isinstance(dataset, Mixture) else None
    if loader is None:
        return Defaults(size=size, samplers=named, mix=mix)

    if loader.batch_sampler is None and batched_names and not list_keys:
        raise SettingsError(
            f"The sampler {min(batched_names)!r} yields batches, and a DataLoader with batch_size=None makes none."
        )
    source, batch_size, drop_last = loader_sampling(pipeline)
    sampler = _as_sampler(source, size, None, batched=list_keys or source is loader.batch_sampler)
    seeds = [generator_seed(source), generator_seed(loader)]
    if isinstance(source, DistributedSampler):
        seeds.insert(0, source.seed)
    plain = {plain_sampler(size, shuffle).name: shuffle for shuffle in (False, True)}
    return Defaults(
        size=size,
        batch_size=batch_size,
        unbatched=loader.batch_sampler is None,
        drop_last=drop_last,
        shuffle=plain.get(sampler.name, False),
        seed=next((seed for seed in seeds if seed is not None), 0),
        sampler=None if sampler.name in plain else sampler,
        samplers=named,
        mix=mix,
    )


def loader_sampling(pipeline: Pipeline) -> tuple[Any, int | None, bool]:
    """What decides the served `DataLoader`'s order, its batch size, and its `drop_last`."""
    assert pipeline.loader is not None
    batch_sampler = pipeline.loader.batch_sampler
    if batch_sampler is None:
        return pipeline.loader.sampler, None, False
    if type(batch_sampler) is BatchSampler:
        return batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last
    return batch_sampler, None, False


def _as_sampler(source: Any, size: int, served_as: str | None, batched: bool) -> Sampler:
    if type(source) is DistributedSampler:
        # Ranks are dealt their batches later. Keeping this sampler's share too would shard the data twice.
        covered = len(source.dataset)  # type: ignore[arg-type]
        return checked_sampler(SamplerSpec(kind="random" if source.shuffle else "sequential", size=covered), size)
    if (spec := sampler_spec(source)) is not None:
        return checked_sampler(spec, size)
    return Sampler("user", f"user({served_as or type(source).__name__})", served_as=served_as, batched=batched)
