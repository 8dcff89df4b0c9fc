"""The description of a sharded dataset, or of a mix with a streamed part: that of its first samples, and its facts."""

from collections.abc import Iterator
from dataclasses import replace

from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import Sharded
from batchwire_server.sampling.keys import digest
from batchwire_server.sampling.streams.facts import LaneFacts, MixFacts, ShardFacts, order_digest, parts_of
from batchwire_server.worker.describe import describe
from batchwire_server.worker.lanes.describe import examine_parts

_FEW_IN_WINDOW = 4  # Shards. With fewer, a batch shows the order of the files.


def is_windowed(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.dataset, Sharded | MixedStream)


def describe_windowed(fetcher: Fetcher, pipeline: Pipeline, probe: bool) -> Description:
    """`fetcher` has the pipeline's `first_samples`."""
    lanes = examine_parts(fetcher.name, pipeline, probe)
    facts = _facts(pipeline, {name: found.facts for name, found in lanes.items()})
    fetcher.seeded(0, 0, 0, fetcher.call, "Reading the first samples", len, fetcher.dataset)
    small, order = describe(fetcher, probe), order_digest(facts)
    if not all(found.facts.repeats for found in lanes.values()):  # Another worker would find other first samples.
        named = small.fingerprint if pipeline.fingerprint else ""
        small = replace(small, fingerprint=named, content="", probe={}, slow_epochs=True)
    return replace(
        small,
        stream=facts,
        fingerprint=small.fingerprint
        if pipeline.fingerprint
        else f"stream-{digest(f'{small.fingerprint}{order}'.encode())}",
        aliases=(),
        probe={**small.probe, "shards, their options and their weights": order},
        defaults=replace(small.defaults, size=0),
        notes=[*small.notes, *_notes(facts)],
        warnings=[*small.warnings, *(warning for found in lanes.values() for warning in found.warnings)],
    )


def _facts(pipeline: Pipeline, lanes: dict[str, LaneFacts]) -> ShardFacts | MixFacts:
    if isinstance(dataset := pipeline.dataset, Sharded):
        return dataset.facts()
    parts = {
        name: part.dataset.facts() if isinstance(part.dataset, Sharded) else lanes[name]
        for name, part in dataset.parts.items()
    }
    return MixFacts(parts=parts, schedule=dataset.schedule)


def _notes(facts: ShardFacts | MixFacts) -> Iterator[str]:
    for name, part in parts_of(facts).items():
        whole = [one.size for one in part.shards if not one.splittable] if isinstance(part, ShardFacts) else []
        if isinstance(part, ShardFacts) and len(whole) > 1:
            wanted = sum(whole) * min(len(whole), _FEW_IN_WINDOW) // len(whole)
            if wanted > part.window_bytes:
                yield (
                    f"{f'in {name!r}, ' * bool(name)}shards are read whole, and a window holds fewer than "
                    f"{min(len(whole), _FEW_IN_WINDOW)}: for a better shuffle, set shuffle_mb to "
                    f"{-(-wanted // 2**20):,}"
                )
