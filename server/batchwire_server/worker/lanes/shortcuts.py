"""A shortcut through a replay: the dataset's own `state_dict`, with a record of the samples that followed it.

Many a `state_dict` loses something, as Hugging Face's does its shuffle buffer. So a lane that has loaded one goes on
from it only if those same samples follow again. That proves no state complete, so the first waits until it would save
a long replay, and the trainer is warned of each that is taken.
"""

import pickle
import time
from typing import Any, NamedTuple

from batchwire_server.ipc.lane_jobs import Shortcut
from batchwire_server.pipeline.fetcher import USER_FAILURES
from batchwire_server.pipeline.generators import global_states
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.lanes.marks import mark

FIRST_SECONDS = 60.0  # Of the dataset's own work, which is what a replay costs.
EVERY_SECONDS = 5.0
TRAIL = 256  # Samples.
_MOST_BYTES = 2**22
_COST_SHARE = 0.01


class Recorded(NamedTuple):
    """The content of a shortcut."""

    state: bytes
    at: int  # The samples taken when the state was saved.
    trail_start: int = 0  # A little later, since a pass that begins may draw from the global generators.
    generators: Any = None  # Their states at that sample.
    trail_end: int = 0
    trail: str = ""


def extended(trail: str, samples: list[Any]) -> str:
    for sample in samples:
        trail = digest(trail.encode(), mark(sample).encode())
    return trail


class Recorder:
    """The maker of one lane's shortcuts."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        can_save = all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))
        self._due = FIRST_SECONDS if can_save else float("inf")
        self._draft: Recorded | None = None

    def after(self, samples: list[Any], taken: int, seconds: float) -> Shortcut | None:
        """Called with each batch's samples, while the dataset is paused after the last."""
        self._due -= seconds
        if (draft := self._draft) is None:
            self._draft = self._save(taken) if self._due <= 0 else None
        elif draft.generators is None:
            self._draft = draft._replace(trail_start=taken, generators=global_states())
        else:
            self._draft = draft._replace(trail_end=taken, trail=extended(draft.trail, samples))
            if taken - draft.trail_start >= TRAIL:
                done, self._draft = self._draft, None
                return Shortcut(taken, pickle.dumps(tuple(done)))
        return None

    def _save(self, taken: int) -> Recorded | None:
        started, self._due = time.perf_counter(), float("inf")
        try:
            state = pickle.dumps(self._dataset.state_dict())
        except USER_FAILURES:
            return None
        if len(state) > _MOST_BYTES:
            return None
        self._due = max(EVERY_SECONDS, (time.perf_counter() - started) / _COST_SHARE)
        return Recorded(state, taken)
