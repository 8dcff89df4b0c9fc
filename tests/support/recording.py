"""The runner and recorder of the cases in golden_orders.json and saved_states.json.

To add a case, give it all but its results, and run `python -m tests.support.recording`. That fills in only what is
missing. A recorded result is a promise to people's checkpoints: where one fails, the code is wrong.
"""

import json
import warnings
from itertools import islice

from torch.utils import data

from batchwire import RemoteLoader
from tests.support import ROOT, Server

FOLDER = ROOT / "tests/fixtures"


def read(name):
    return json.loads((FOLDER / name).read_text())


def serve():
    return Server(FOLDER / "batchwire.toml")


def loaders(url, dataset, settings):
    """One for each rank. A torch sampler is written as its class's name and its arguments, a `range` as its size."""
    settings = {"world_size": 1, **settings}
    if isinstance(settings.get("sampler"), list):
        kind, first, options = settings["sampler"]
        settings["sampler"] = getattr(data, kind)(range(first) if isinstance(first, int) else first, **options)
    return [RemoteLoader(url, dataset, rank=rank, **settings) for rank in range(settings["world_size"])]


def take(loader, steps=None, values=False):
    with loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last step has too few samples")
        return [batch if values else loader.last.indices for batch in islice(loader, steps)]


def golden_result(url, case):
    ranks = loaders(url, case["dataset"], case["settings"])
    for loader in ranks:
        loader.set_epoch(case.get("epoch", 0))
    length, state = len(ranks[0]), ranks[0].state_dict()
    batches = [take(loader, case.get("steps"), values=case["dataset"] == "seeds") for loader in ranks]
    return {"fingerprint": state["fingerprint"], "sampler": state["sampler"], "len": length, "ranks": batches}


def continued(url, case, state):
    """The rest of the state's epoch on each rank, and the start of the one after."""
    ranks = loaders(url, case["dataset"], case["resumed with"])
    for loader in ranks:
        loader.load_state_dict(state)
    return {"rest": [take(loader) for loader in ranks], "then": [take(loader, 2) for loader in ranks]}


def _saved_state(url, case):
    state = None
    for settings, steps in case["saved after"]:
        loader = loaders(url, case["dataset"], settings)[0]
        loader.set_epoch(case.get("epoch", 0))
        if state is not None:
            loader.load_state_dict(state)
        take(loader, steps)
        state = loader.state_dict()
    return state


def write(name, cases):
    def lines(case):
        return ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in case.items())

    body = ",\n".join(f"  {json.dumps(title)}: {{\n{lines(case)}\n  }}" for title, case in cases.items())
    (FOLDER / name).write_text(f"{{\n{body}\n}}\n")


if __name__ == "__main__":
    orders, states = read("golden_orders.json"), read("saved_states.json")
    with serve() as server:
        for case in orders.values():
            if "result" not in case:
                case["result"] = golden_result(server.url, case)
        for case in states.values():
            if "result" not in case:
                case["state"] = _saved_state(server.url, case)
                case["result"] = continued(server.url, case, case["state"])
    write("golden_orders.json", orders)
    write("saved_states.json", states)
