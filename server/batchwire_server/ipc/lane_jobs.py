"""The jobs of a lane: a worker that holds one pass over an iterable dataset. Unlike other jobs, they come in order."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchwire.errors import BatchwireError
from batchwire_server.ipc.jobs import Preview
from batchwire_server.sampling.streams.facts import LaneFacts


@dataclass(frozen=True, kw_only=True)
class PassSpec:
    """One pass over an iterable dataset in all its lanes, and what is made of its samples."""

    dataset: str
    facts: LaneFacts
    seed: int
    epoch: int
    batch_size: int = 1
    drop_last: bool = False
    encodings: tuple[str, ...] = ()
    preview: Preview | None = None
    part: str | None = None  # Of a mix. Each batch is then a pickled list of rows, neither transformed nor collated.

    @property
    def name(self) -> str:
        return self.dataset if self.part is None else f"{self.dataset}/{self.part}"


@dataclass(frozen=True)
class OpenLane:
    """The job that begins a pass. It reads nothing."""

    spec: PassSpec
    lane: int
    is_checked: bool = True  # Or else the worker loaded its own data, and must compare that with the server's.
    forks: bool = False  # The pass runs in a child process, so that the worker can make another afterwards.


@dataclass(frozen=True)
class Replay:
    """The job that passes over samples for a moment, until `count` are taken, and gives a `LaneResult`."""

    count: int
    shortcut: bytes | None = None  # Only in a lane's first. One that proves wrong is an error, and spoils the lane.


@dataclass(frozen=True)
class ReadLane:
    """The job that makes the next few batches, and gives a `LaneResult`.

    Each frame in the payload has no entries but its type and its layout, since a lane does not know the step.
    """

    most: int
    dry: int = 0  # So many of the first are only counted.
    palette: bool = False


class Made(NamedTuple):
    """One batch of a lane."""

    taken: int  # The lane's samples once it is done.
    digest: int  # Of the last few of those.
    size: int  # Samples in it, with those skipped.
    skipped: tuple[tuple[int, str], ...] = ()  # The place of each in the batch, and the reason.
    end: int = 0  # In the payload.
    unfit: bool = False  # As in `BatchResult`.


class Shortcut(NamedTuple):
    """A way to a sample of a lane that passes over those before it. Only a lane reads `data`."""

    taken: int
    data: bytes


@dataclass
class LaneResult:
    """What a lane has done in one job."""

    taken: int = 0
    digest: int = 0
    made: list[Made] = field(default_factory=list)
    is_ready: bool = True  # False while a replay has further to go.
    ended: bool = False
    error: BatchwireError | None = None  # Of the next batch.
    warnings: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)  # Of each sample, where lanes may overlap.
    shortcut: Shortcut | None = None
    seconds: float = 0.0


LaneJob = OpenLane | Replay | ReadLane
