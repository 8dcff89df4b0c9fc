"""The jobs that the HTTP process gives to workers, and their results. Each job is pure, so any worker may redo it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import BatchwireError
from batchwire_server.ipc.shard_jobs import PrepareGroup, ReadChunks
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.plan import Draws, name_indices
from batchwire_server.sampling.recipes import Recipe
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.sampling.streams.facts import StreamFacts
from batchwire_server.sampling.streams.rows import Row

MAX_BAD_RUN = 1000  # Samples in a row that may fail in skip mode. More means that the data is gone, not dirty.
MAX_COMPARED_DRAWS = 2**22  # In an epoch whose order `check` compares. A local sampler holds each as a Python int.


@dataclass(frozen=True)
class Describe:
    """The job that gives a `Description`. Without `probe` no sample is loaded."""

    dataset: str
    probe: bool = True


@dataclass(frozen=True, kw_only=True)
class Description:
    """The facts about a pipeline that the HTTP process works from."""

    name: str
    fingerprint: str
    defaults: Defaults
    fields: dict[str, dict[str, Any]]
    label_names: list[str] | None
    on_error: str
    has_lengths: bool  # They are given, so they need no pass over the data.
    pad_multiple: int
    max_length: int | None
    notes: list[str]  # For the start-up log.
    probe: dict[str, str] = field(default_factory=dict)  # Digests of one fixed batch's fields.
    attributes: dict[str, Any] = field(default_factory=dict)  # Of the dataset, that trainers may read.
    content: str = ""  # The second part of the fingerprint.
    aliases: tuple[str, ...] = ()  # Other fingerprints that released checkpoints may hold for this data.
    warnings: list[str] = field(default_factory=list)  # For the start-up log, and for every trainer.
    slow_epochs: bool = False  # The dataset's `set_epoch` is too slow to call for an epoch that may not come.
    has_loader: bool = False  # The user's own, whose order `check` can compare.
    levers: tuple[str, ...] = ()  # Options that would make its batches cheaper, for `loader.stats()` to name.
    stream: StreamFacts | None = None  # Where the dataset is streamed. Its `defaults.size` is then 0.

    def padded(self, lengths: Indices) -> Indices:
        """These lengths, cut and rounded as the collate function will."""
        return -(-np.clip(lengths, 1, self.max_length) // self.pad_multiple) * self.pad_multiple


@dataclass(frozen=True, kw_only=True)
class MakeBatches:
    """The job that gives a `BatchResult`, with the frames as payload.

    With `preview`, the payload is one batch as JSON.
    """

    dataset: str
    seed: int
    epoch: int
    batches: list[Draws]
    encodings: tuple[str, ...] = ()
    palette: bool = False  # That encoding comes and goes within a stream.
    preview: "Preview | None" = None
    substitutes: list[int] | None = None  # In skip mode: draws that may replace the first batch, if all of it is bad.
    rows: dict[int, Row] | None = None  # Of a streamed dataset: each draw's own.
    exactly: int | None = None  # Where a result is made again: the batches that it had, however long they take now.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "batches": list(map(tuple, self.batches))}  # Named tuples pickle several times slower.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, batches=list(map(Draws._make, state["batches"])))


@dataclass(frozen=True)
class Preview:
    """The options of a JSON preview."""

    limit: int  # The most values shown of each field.
    rich: bool = False  # Adds decoded tokens and thumbnails.
    # The part that is shown, as in `api.models.PreviewQuery`.
    first_row: int = 0
    only_row: int | None = None
    first_field: int = 0
    field: str | None = None
    window: tuple[tuple[int, int | None], ...] = ()
    skip_nonfinite: int = 0


@dataclass
class BatchResult:
    """The result of `MakeBatches`.

    The first `count` batches are done. A worker stops early at a failure, or when the job proves too large.
    """

    count: int = 0
    samples: int = 0
    seconds: float = 0.0
    error: BatchwireError | None = None  # Of the next batch.
    needs_substitutes: bool = False  # Every sample of the next batch is bad.
    skipped: list[tuple[int, str]] = field(default_factory=list)  # Index and reason.
    ends: list[int] = field(default_factory=list)  # Of each batch in the payload, unless they are bundled.
    shortened: set[int] = field(default_factory=set)  # The steps that lost a sample.
    shared: bool = False  # The batches were computed for another job.
    unfit: int = 0  # Batches whose floats were to have a palette, and have none.


@dataclass(frozen=True)
class ShowSample:
    """The job whose payload is one sample as JSON."""

    dataset: str
    index: int
    preview: Preview
    epoch: int = 0


@dataclass(frozen=True)
class RunSampler:
    """The job that gives a user's sampler's indices, and its batch bounds if it yields lists."""

    dataset: str
    served_as: str | None
    seed: int
    epoch: int


@dataclass(frozen=True)
class FollowSampler(RunSampler):
    """The same for a worker of its own. It gives `SamplerProgress` after `seconds`, and is then sent again."""

    seconds: float


@dataclass
class SamplerProgress:
    """What a sampler has done so far."""

    loads: int = 0
    draws: int = 0


@dataclass(frozen=True)
class NameEarlier:
    """The fingerprints of an earlier mix or dataset, if its sources were these of today's parts."""

    dataset: str
    recipe: Recipe
    parts: tuple[int, ...]


@dataclass(frozen=True)
class ReadLabels:
    """The job that gives each sample's place among the distinct labels."""

    dataset: str


NO_LABELS = "No class labels are served. Give them with Pipeline(..., labels=...) or --label."


@dataclass(frozen=True)
class CountLabels:
    """The job that gives the statistics of the labels, as JSON."""

    dataset: str
    spread: range  # The samples to count where that costs nothing.
    field: str | None = None  # Of the samples. Default: the pipeline's `labels`.


@dataclass(frozen=True)
class NameLength:
    """The job that gives what `ReadLengths` would measure, by the first of these samples that loads."""

    dataset: str
    indices: range


class Measured(NamedTuple):
    """The result of `NameLength`."""

    field: str | None = None  # None where the pipeline has a function for it.
    guess: bool = False  # Whether it is only the first sequence of numbers.
    dimensions: int = 1


@dataclass(frozen=True)
class ReadLengths:
    """The job that gives the lengths of the samples in a range, or of as many of the first as it has time for."""

    dataset: str
    indices: range
    rows: dict[int, Row] | None = None  # Of a streamed dataset: the one that each index stands for.


@dataclass(frozen=True)
class RepeatBatch:
    """The job that makes one batch again, and gives the paths at which it differs from an earlier frame."""

    dataset: str
    batch: MakeBatches
    earlier: bytes


@dataclass(frozen=True)
class CompareBatch:
    """The job that gives a `Comparison` of one batch with the real loader's."""

    dataset: str
    batch: MakeBatches


class Difference(NamedTuple):
    """One way in which a served batch is not the real loader's."""

    path: str  # Such as batch[1][0]['boxes'].
    aspect: str  # type, attribute, format, dtype, keys, length, shape or value.
    own: str
    served: str
    unregistered: str = ""  # The class that loses something on the way.
    method: str = ""  # The loader's own method that causes it.
    harmless: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `CompareBatch`."""

    differences: list[Difference] = field(default_factory=list)
    unsteady: list[str] = field(default_factory=list)  # The paths at which the served batch does not equal itself.
    failure: str | None = None  # Of serving the batch again.


@dataclass(frozen=True, eq=False)
class CompareOrder:
    """The job that gives an `OrderComparison` of the served epoch 0 with the real loader's."""

    dataset: str
    seed: int
    indices: Indices
    sizes: Indices  # Of each batch.


class OrderComparison(NamedTuple):
    """The result of `CompareOrder`."""

    fault: str | None
    summary: str = ""  # What agrees, where there is no fault.


CheckJob = RepeatBatch | CompareBatch | CompareOrder
Job = (
    Describe
    | MakeBatches
    | ShowSample
    | RunSampler
    | ReadLabels
    | CountLabels
    | NameLength
    | ReadLengths
    | NameEarlier
    | ReadChunks
    | PrepareGroup
    | CheckJob
)


def name_batch(dataset: str, epoch: int, draws: Draws) -> str:
    return f"step {draws.step} of epoch {epoch} of {dataset!r} (samples {name_indices(draws.indices)})"


def name_job(job: Job) -> str:
    if isinstance(job, MakeBatches):
        first = name_batch(job.dataset, job.epoch, job.batches[0])
        return first if len(job.batches) == 1 else f"{len(job.batches)} batches from {first}"
    if isinstance(job, RepeatBatch | CompareBatch):
        return name_job(job.batch)
    if isinstance(job, ReadChunks | PrepareGroup):
        return (
            f"{'reading' if isinstance(job, ReadChunks) else 'preparing samples from'} {job.names} of {job.dataset!r}"
        )
    if isinstance(job, ShowSample):
        return f"sample {job.index} of {job.dataset!r}"
    if isinstance(job, ReadLengths):
        return f"the lengths of samples {job.indices.start} to {job.indices[-1]} of {job.dataset!r}"
    if isinstance(job, Describe | NameEarlier | NameLength):
        return f"the first samples of {job.dataset!r}"
    subject = "labels" if isinstance(job, ReadLabels | CountLabels) else "sampler"
    return f"the {subject} of {job.dataset!r}"
