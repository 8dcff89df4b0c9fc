"""A dataset that tells which code its workers run: its label names are the files that they have loaded."""

import sys

from batchwire_server import Pipeline


def origin():
    ours = [module for name, module in sys.modules.items() if name.split(".")[0] in ("batchwire", "batchwire_server")]
    files = [module.__file__ for module in ours if vars(module).get("__file__")]
    return Pipeline(range(1), labels=[0], label_names=files)
