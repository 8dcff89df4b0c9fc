"""Reading a table both ways, converted and streamed, and doing what an error says."""

import re
import shlex

import numpy as np
import pytest

from batchwire.errors import SettingsError
from batchwire_server.sources.registry import DatasetConfig
from tests.support.files import load, samples
from tests.support.shards import faults, streamed

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["converted", "streamed"])


def served(folder, name, content=None, **options):
    """The samples as plain values, with text for bytes, and names for class ids. Raises a stream's first bad row."""
    pipeline = load(folder, name, content, **options)
    if options.get("stream") and options.get("on_error") != "skip":
        for fault in faults(pipeline.dataset):
            raise SettingsError(fault)
    rows = []
    for sample in streamed(pipeline) if options.get("stream") else samples(pipeline):
        row = {key: np.asarray(value).tolist() for key, value in sample.items()}
        row = {key: bytes(value).decode() if key.endswith("input_ids") else value for key, value in row.items()}
        if (names := pipeline.label_names) and "labels" in row and not names[0].isdecimal():
            ids = row["labels"]
            row["labels"] = [names[at] for at in ids if at != -100] if isinstance(ids, list) else names[ids]
        rows.append(tuple(row.values()))
    return rows


def refusal(folder, name, content=None, **options):
    with pytest.raises(SettingsError) as caught:
        served(folder, name, content, **options)
    return str(caught.value)


def advised(message, choice=0):
    """The options that a message's first advice sets, as a shell would read them. "or" parts the choices."""
    advice = re.findall(r"[Ss]et (--.*?)(?:\.$|\. [A-Z])", message)[0]
    words = shlex.split(re.split(r" or (?=--)", advice)[choice])
    options = {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        repeats = DatasetConfig.model_fields[name].default == []
        options[name] = [*options.get(name, []), value] if repeats else value
    return options


def warnings(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
