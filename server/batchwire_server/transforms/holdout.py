"""The two pipelines whose samples are another's, split once and for all into training and validation.

Checkpoints rest on the split, so the same samples and share must choose the same samples in every release.
"""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline, is_streamed
from batchwire_server.pipeline.fetcher import get_items
from batchwire_server.sampling.keys import Indices, derive_key, digest, hash_words

logger = logging.getLogger(__name__)


class Consecutive:
    """A dataset whose rows are cut from one run of tokens, so that a document may go on in the next."""

    row_length: int


class Repeating(ABC):
    """A dataset whose samples may show the same thing, so that validating on one would test what another taught."""

    @abstractmethod
    def originals(self) -> Indices | None:
        """A number for each sample, from 0 with no gaps. Those with the same one belong on one side."""


class Augmenting(ABC):
    """A dataset that varies its samples at random."""

    @abstractmethod
    def unaugmented(self) -> Any:
        """The same samples, in the same shape, with nothing left to chance."""


class Side(Subset[Any]):
    """The samples on one side of a split, in the order that they had."""

    indices: Any  # A range or an array.

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[int(self.indices[index])]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return get_items(self.dataset, [int(self.indices[index]) for index in indices])


def split(name: str, pipeline: Pipeline, share: float) -> dict[str, Pipeline]:
    """The training side under `name`, and `share` of the samples under `name.holdout`."""
    dataset = pipeline.dataset
    if is_streamed(dataset):
        raise SettingsError(
            "holdout chooses samples by index, and a stream has none. Leave it out, and serve some of the shards under "
            "a name of their own, as in train='part-[1-9]*' val='part-0*'. Or, unless they are tar files, leave out "
            "--stream."
        )
    kept, held = _choose(name, dataset, share)
    logger.info("%s: holding out %d of %d samples, as %s.holdout.", name, len(held), len(dataset), name)
    if pipeline.labels is not None and len(lost := np.setdiff1d(pipeline.labels[held], pipeline.labels[kept])):
        names = dict(enumerate(pipeline.label_names or ()))
        examples = ", ".join(repr(names.get(label, label)) for label in lost[:5].tolist())
        logger.warning("%s: holdout leaves no training sample of %d classes, such as %s.", name, len(lost), examples)
    plain = dataset.unaugmented() if isinstance(dataset, Augmenting) else dataset
    return {
        name: _side(pipeline, Side(dataset, kept), f"without {share!r}"),
        f"{name}.holdout": _side(pipeline, Side(plain, held), f"only {share!r}"),
    }


def _choose(name: str, dataset: Any, share: float) -> tuple[Any, Any]:
    """The indices to train on, and those to hold out."""
    originals = dataset.originals() if isinstance(dataset, Repeating) else None
    size = len(dataset) if originals is None else int(originals.max()) + 1
    if (count := max(1, round(share * size))) >= size:
        advice = "Lower it." if size > 1 else "Leave it out."
        raise SettingsError(f"holdout={share:g} of {size:,} distinct samples leaves none to train on. {advice}")
    if isinstance(dataset, Consecutive):  # Scattered rows would each share a document with the training side.
        return range(size - count), range(size - count, size)
    # An index keeps its word, so a larger share holds out a superset, and appended samples move few of the others.
    words = hash_words(derive_key("holdout"), np.arange(size))
    is_held = words < np.partition(words, count)[count]
    if originals is not None:
        is_held = is_held[originals]
        _report_groups(name, size, is_held, share)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _report_groups(name: str, groups: int, is_held: Any, share: float) -> None:
    if groups < len(is_held):
        logger.info("%s: holdout keeps samples with the same input together, in %d groups.", name, groups)
    due, count = max(1, round(share * len(is_held))), np.count_nonzero(is_held)
    if not due / 2 <= count <= 2 * due:
        logger.warning(
            "%s: holdout=%g takes %d samples instead of %d, since those with the same input stay together. For an "
            "exact share, remove the repeats or serve a validation file.",
            *(name, share, count, due),
        )


def _side(whole: Pipeline, side: Side, which: str) -> Pipeline:
    result = copy.copy(whole)
    result.dataset, chosen = side, side.indices
    if isinstance(chosen, range):  # NumPy would list it first.
        chosen = slice(chosen.start, chosen.stop)
    for fact in ("lengths", "labels"):
        if (values := getattr(whole, fact)) is not None and not callable(values):
            setattr(result, fact, np.asarray(values)[chosen])
    # The same samples are split otherwise where they have parents.
    indices = b"" if isinstance(chosen, slice) else chosen.astype("<i8").tobytes()
    result.fingerprint = digest(b"holdout", str(whole.fingerprint).encode(), which.encode(), indices)
    return result
