"""A look at a stream's first samples, for the checks that packing and mixing make at start-up."""

import copy
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.streams.at_hand import first_samples
from batchwire_server.pipeline.streams.sharded import Sharded

logger = logging.getLogger(__name__)


def first_look(name: str, pipeline: Pipeline) -> Pipeline | None:
    """A small map-style pipeline, or `None` for an iterable dataset that cannot be read harmlessly outside a worker."""
    first = first_samples(pipeline)
    with generators_kept():
        if isinstance(pipeline.dataset, Sharded):
            Fetcher(name, first).call("Reading the first samples", len, first.dataset)
            return first
        try:
            copy.deepcopy(pipeline.dataset)  # One that holds an open iterator would lose the samples that are read.
            len(first.dataset)
        except USER_FAILURES as error:
            logger.warning(
                "The samples of %s cannot be read at start-up (%.200r), so they are not checked against its collate "
                "function or other parts of a mix.",
                name,
                error,
            )
            return None
    return first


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
