"""Saving a loader's state with `torch.save` and `torch.distributed.checkpoint`, and resuming from it."""

import warnings
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import WeightedRandomSampler

from batchwire import RemoteLoader
from tests.support.release.programs.recording import as_released, take


class Case(NamedTuple):
    dataset: str
    steps: list  # Taken in each loop before saving. `None` is a whole epoch.
    settings: dict
    changes: dict  # To the settings, on resuming.


CASES = {
    "unused": Case("augmented", [], {"seed": 5}, {"seed": None}),
    "mid-epoch": Case("augmented", [None, 2], {}, {}),
    "finished": Case("augmented", [None], {}, {}),
    "other ranks": Case("augmented", [1], {"rank": 1, "world_size": 2}, {"world_size": 3, "batch_size": 2}),
    "by length": Case("tokens", [2], {"bucket": True, "max_tokens": 80}, {"max_tokens": 50}),
    "a served sampler": Case("tokens", [2], {"sampler": "own"}, {}),
    "balanced": Case("tokens", [3], {"sampler": "balanced"}, {"drop_last": True}),
    "weighted": Case("tokens", [1], {"sampler": WeightedRandomSampler(range(1, 24), 15)}, {}),
    "skipping": Case("dirty", [2], {}, {}),
    "mixed": Case("mixed", [None, 2], {}, {}),
    "packed": Case("rows", [2], {}, {}),
    "objects": Case("records", [2], {}, {}),
    "a file": Case("reviews", [1], {"batch_size": 4, "shuffle": True}, {}),
    "images": Case("cropped", [1], {"batch_size": 2, "shuffle": True}, {}),
}


def save(url, folder):
    """Saves each case in both ways, and returns the states."""
    warnings.simplefilter("ignore")  # Of there being no process group.
    states = {}
    for name, case in CASES.items():
        with RemoteLoader(url, case.dataset, **case.settings) as loader:
            for steps in case.steps:
                take(loader, steps)
            states[name] = loader.state_dict()
            torch.save({"loader": states[name]}, folder / f"{name}.pt")
            dcp.save({"loader": loader}, checkpoint_id=folder / name)
    return states


def resume(url, folder, names=CASES):
    """For each case and each way of saving: the restored state, the length and the next two loops."""
    warnings.simplefilter("ignore")
    seen = {}
    for name in names:
        case = CASES[name]
        for way in ("torch.save", "dcp"):
            with RemoteLoader(url, case.dataset, **{**case.settings, **case.changes}) as loader:
                if way == "dcp":
                    dcp.load({"loader": loader}, checkpoint_id=folder / name)
                else:
                    loader.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True)["loader"])
                restored = as_released(loader.state_dict())
                seen[name, way] = restored, len(loader), take(loader), take(loader), as_released(loader.state_dict())
    return seen


def go_on(url, name, state=None):
    """The state after two steps, if none is given, and the indices of the steps after it."""
    with RemoteLoader(url, name) as loader:
        if state is None:
            take(loader, 2)
            state = loader.state_dict()
        len(loader)  # It has met the server before the state is loaded, as under most frameworks.
        loader.load_state_dict(state)
        return state, [step["indices"] for step in take(loader)]
