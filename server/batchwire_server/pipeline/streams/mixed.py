"""A mix that has a streamed part."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchwire_server.sampling.streams.facts import Schedule

if TYPE_CHECKING:
    from batchwire_server.pipeline.definition import Pipeline


@dataclass(frozen=True, eq=False)
class MixedStream:
    """The parts of a mix and their weights. Each part's dataset is `Sharded`, or is another iterable dataset."""

    parts: "dict[str, Pipeline]"
    schedule: Schedule
