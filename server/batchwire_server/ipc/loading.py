"""What a worker is to load, and the job that asks what it has loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwire.wire.params import Params
from batchwire_server.config.targets import Target
from batchwire_server.ipc.code import Files
from batchwire_server.sources.python.offer import Offer


@dataclass(frozen=True)
class LoadSpec:
    """The targets of one pool."""

    targets: Mapping[str, Target]
    params: Params | None = None  # A trainer's, for the one target of a variant.
    code: Files = field(default_factory=dict)  # Imported in place of what is on the disk. It grows as more is met.


@dataclass(frozen=True)
class TakeStock:
    """The job that gives a `Stock`."""


@dataclass(frozen=True)
class Stock:
    """What a worker has loaded."""

    offers: dict[str, Offer] = field(default_factory=dict)  # By target.
    imported: Files = field(default_factory=dict)
