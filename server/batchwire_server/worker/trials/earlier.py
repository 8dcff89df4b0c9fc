"""The fingerprint that some of today's sources would have had together, which tells whose places a state holds."""

import copy
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Subset

from batchwire.wire import fingerprints
from batchwire_server.ipc.jobs import NameEarlier
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.transforms.mix import Mixture, given_fingerprint
from batchwire_server.worker.trials.fingerprint import Examination


def name_earlier(fetcher: Fetcher, job: NameEarlier) -> list[str]:
    """The fingerprints that a state may have for it."""
    today, recipe, pipeline = fetcher.dataset, job.recipe, copy.copy(fetcher.pipeline)
    if not isinstance(today, Mixture):
        return []
    weights, given = list(recipe.schedule[0][1]), [today.fingerprints[part] for part in job.parts]
    name = given_fingerprint(given, list(recipe.sizes), weights, recipe.epoch_size) if recipe.is_mix else given[0]
    if name is not None:
        return [name]
    starts, chosen = list(accumulate(today.sizes, initial=0)), list(zip(job.parts, recipe.sizes, strict=True))

    def cut(column: Any) -> Any:
        if column is None or callable(column):
            return None
        return np.concatenate([column[starts[part] : starts[part] + size] for part, size in chosen])

    parts = [
        today.parts[part] if size == today.sizes[part] else Subset(today.parts[part], range(size))
        for part, size in chosen
    ]
    pipeline.dataset = Mixture(parts, weights) if recipe.is_mix else parts[0]
    pipeline.labels, pipeline.folder_labels = cut(pipeline.fingerprinted_labels), None
    pipeline.lengths = cut(pipeline.lengths)
    fetcher.begin(0)
    earlier = copy.copy(fetcher)  # It shares the generators and the epochs, which belong to the same objects.
    earlier.pipeline, earlier.dataset = pipeline, pipeline.dataset
    found = Examination(earlier, load=True).fingerprint()
    return [fingerprints.join(name, found.content) for name in (found.name, *found.aliases)]
