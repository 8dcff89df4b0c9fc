"""Pipelines as each library's documentation writes them, one module a library. Each is a function that builds a loader.

They read the small files that `files.write_all` makes, from the folder that `LIBRARY_FILES` names.
"""

import os
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for a newer version.

SAMPLES = 14  # In most datasets here: three batches of four, and a short one.
CLASSES = ["ant", "bee"]


def data(name):
    return Path(os.environ["LIBRARY_FILES"], name)
