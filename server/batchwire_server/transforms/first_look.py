"""A look at a stream's first samples, for the checks that packing and mixing make at start-up."""

import logging
import pickle
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

import numpy as np
import torch

from batchwire_server.forking import Forked
from batchwire_server.pipeline.definition import Pipeline, has_lanes
from batchwire_server.pipeline.epochs import find_targets
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.streams.at_hand import first_samples
from batchwire_server.pipeline.torch_internals import set_worker_info, worker_dataset

logger = logging.getLogger(__name__)

_SAMPLES = 8
_SECONDS = 120


def first_look(name: str, pipeline: Pipeline) -> Pipeline | None:
    """A small map-style pipeline, or `None` where an iterable dataset gives no samples for it."""
    rows: list[bytes] | str = []
    if has_lanes(pipeline.dataset) and pipeline.fingerprint and not pipeline.exact:
        rows = "a look could use up a live source"
    elif has_lanes(pipeline.dataset):
        with closing(Forked(partial(_OnlyLane, pipeline))) as lane:
            lane.call("first_rows")
            rows = "it crashed or hung" if (answer := lane.answer(_SECONDS)) is None else answer
    if isinstance(rows, str):
        logger.warning("The samples of %s are not checked against a collate or other parts of a mix: %s.", name, rows)
        return None
    first = first_samples(pipeline, [("", rows)] if rows else [])
    with generators_kept():
        Fetcher(name, first).call("Reading the first samples", len, first.dataset)
    return first


class _OnlyLane:
    """An iterable dataset in a child process, since a loop may change it or use it up."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._dataset, self._hooks = pipeline.dataset, pipeline.defaults.init_hooks

    def first_rows(self) -> list[bytes] | str:
        """Or what went wrong."""
        try:
            for target in find_targets({"dataset": self._dataset}).values():
                target.set_epoch(0)
            set_worker_info(self._dataset, 0)
            for hook, dataset in self._hooks:
                with worker_dataset(dataset):
                    hook(0)
            return [pickle.dumps(sample) for sample in islice(self._dataset, _SAMPLES) if sample is not None]
        except USER_FAILURES as error:
            return f"reading them raised {error!r:.200}"


@contextmanager
def generators_kept() -> Iterator[None]:
    """The rest of the user's module may draw its data from them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
