"""The description of a sharded dataset, or of a mix with a streamed part: that of its first samples, and its facts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.streams.at_hand import first_rows
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import Sharded
from batchwire_server.sampling.keys import digest
from batchwire_server.sampling.streams.facts import LaneFacts, MixFacts, ShardFacts, order_digest
from batchwire_server.worker.lanes.describe import examine_parts
from batchwire_server.worker.trials.describe import describe
from batchwire_server.worker.trials.digests import Digester, Digests

_FEW_IN_WINDOW = 4  # Shards or row groups. With fewer, a batch shows the order of the files.


def is_windowed(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.dataset, Sharded | MixedStream)


def describe_windowed(fetcher: Fetcher, pipeline: Pipeline, probe: bool) -> Description:
    """`fetcher` has the pipeline's `first_samples`."""
    lanes = examine_parts(fetcher.name, pipeline, probe)
    facts = _facts(pipeline, {name: found.facts for name, found in lanes.items()})
    fetcher.seeded(0, 0, 0, fetcher.call, "Reading the first samples", len, fetcher.dataset)
    small, order = describe(fetcher, probe), order_digest(facts)
    if not all(
        found.facts.repeats and found.is_lasting for found in lanes.values()
    ):  # Another worker would find other first samples.
        named = small.fingerprint if pipeline.fingerprint else ""
        small = replace(small, fingerprint=named, content="", probe={}, slow_epochs=True)
    own = "stream-" + digest(f"{small.fingerprint}{order}".encode())
    unsteady = _check_reading(fetcher) if probe else []
    return replace(
        small,
        stream=facts,
        fingerprint=small.fingerprint if pipeline.fingerprint else own,
        aliases=(),
        probe={**small.probe, "shards, their options and their weights": order},
        defaults=replace(small.defaults, size=0),
        notes=[*small.notes, *_notes(fetcher.dataset.parts)],
        warnings=[*small.warnings, *unsteady, *(warning for found in lanes.values() for warning in found.warnings)],
    )


def _check_reading(fetcher: Fetcher) -> list[str]:
    """A place counts records, so a function that yields them in another order each time would resume on others."""

    def read(part: Sharded) -> list[Digests]:
        return [Digester()(part.load(row)) for row in first_rows(part, fetcher.skips)]

    warnings = []
    for name, part in fetcher.dataset.parts.items():
        if isinstance(part, Sharded) and not part.is_builtin:
            with suppress(*USER_FAILURES):  # A sample that fails is reported when it is drawn.
                if fetcher.seeded(0, 0, 0, read, part) != fetcher.seeded(0, 0, 0, read, part):
                    warnings.append(
                        f"{fetcher.name}{f'/{name}' * bool(name)}: reading the first shard twice under one seed gave "
                        "other samples. So a resume or a lost worker may repeat some and miss others. Yield a file's "
                        "samples in one order, and leave shuffling to the server."
                    )
    return warnings


def _facts(pipeline: Pipeline, lanes: dict[str, LaneFacts]) -> ShardFacts | MixFacts:
    if isinstance(dataset := pipeline.dataset, Sharded):
        return dataset.facts()
    parts = {
        name: part.dataset.facts() if isinstance(part.dataset, Sharded) else lanes[name]
        for name, part in dataset.parts.items()
    }
    return MixFacts(parts=parts, schedule=dataset.schedule)


def _notes(parts: Mapping[str, object]) -> Iterator[str]:
    for name, part in parts.items():
        if not isinstance(part, Sharded) or not (total := sum(shard.size for shard in part.shards)):
            continue
        whole = [shard.size for shard in part.shards if not shard.splittable]
        unit, what = (sum(whole) // len(whole), "shards") if whole else (part.unit_bytes, "row groups")
        if unit < total and (wanted := min(total, unit * _FEW_IN_WINDOW)) > part.window_bytes:
            yield (
                f"{f'in {name!r}, ' * bool(name)}{what} of about {unit / 2**20:,.1f} MB are read whole, so a window "
                f"holds few: for a better shuffle and steadier memory, set shuffle_mb to {-(-wanted // 2**20):,}"
            )
