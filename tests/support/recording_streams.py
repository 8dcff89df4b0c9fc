"""The runner and recorder of the cases in golden_streams.json, as `recording` is for datasets that have an index."""

import warnings
import zlib
from collections.abc import Mapping
from itertools import islice

from tests.support import Server, recording, tensor_bytes


def serve(*flags):
    return Server(recording.FOLDER / "streams.toml", *flags)


def summary(batch):
    """The values, or a checksum of each row of tokens."""
    if isinstance(batch, Mapping):
        return " ".join(f"{zlib.crc32(tensor_bytes(row)) % 2**16:04x}" for row in batch["input_ids"])
    return " ".join(f"{value:g}" for value in batch.tolist())


def take(loader, steps):
    with loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last step has too few samples")
        return [summary(batch) for batch in islice(loader, steps)]


def begun(url, case):
    """Each rank's first steps, and the state after them."""
    ranks = recording.loaders(url, case["dataset"], case["settings"])
    for loader in ranks:
        loader.set_epoch(case.get("epoch", 0))
    return [take(loader, case["steps"]) for loader in ranks], ranks[0].state_dict()


def continued(url, case):
    ranks = recording.loaders(url, case.get("resumed on", case["dataset"]), case["resumed with"])
    for loader in ranks:
        loader.load_state_dict(case["state"], strict="resumed on" not in case)
    return [take(loader, 30) for loader in ranks]


if __name__ == "__main__":
    cases = recording.read("golden_streams.json")
    with serve() as server:
        for case in cases.values():
            if "rest" not in case:
                case["first"], case["state"] = begun(server.url, case)
                case["rest"] = continued(server.url, case)
    recording.write("golden_streams.json", cases)
