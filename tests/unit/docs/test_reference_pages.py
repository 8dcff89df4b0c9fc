"""docs/client.md and docs/server.md agree with the code."""

import inspect
import json
import re

import pytest

import batchwire
from batchwire import RemoteLoader
from batchwire.wire.settings import Cursor
from batchwire_server import Pipeline
from batchwire_server.config.server import ServerSettings
from tests.support import ROOT
from tests.support.sampling import Case, steps_of

CLIENT, SERVER = ((ROOT / "docs" / name).read_text() for name in ("client.md", "server.md"))


def table(page, heading):
    """The cells of each row of the first table under a heading."""
    lines = re.search(r"(?m)(^\|.*\n)+", page.split(f"\n## {heading}\n")[1])[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def defaults(page, heading):
    return {row[0].strip("`"): row[1] for row in table(page, heading)}


def test_the_settings_table_has_every_setting_and_its_default():
    listed = defaults(SERVER, "Settings")
    assert list(listed) == list(ServerSettings.model_fields)
    for name, field in ServerSettings.model_fields.items():
        if isinstance(field.default, int | float) or (isinstance(field.default, str) and field.default):
            assert listed[name] == f"`{str(field.default).lower()}`", name
        else:
            assert not listed[name].startswith("`"), name


def test_the_arguments_of_the_loader_and_of_a_pipeline():
    arguments = inspect.signature(RemoteLoader).parameters.values()
    expected = {one.name: "" if one.default is one.empty else f"`{one.default}`" for one in arguments}
    assert defaults(CLIENT, "Arguments") == expected
    assert list(defaults(SERVER, "Pipeline")) == list(inspect.signature(Pipeline).parameters)


def test_the_errors_and_their_other_bases():
    errors = {name: getattr(batchwire, name) for name in batchwire.__all__ if name.endswith("Error")}
    del errors["BatchwireError"]
    bases = {name: "".join(f"`{base.__name__}`" for base in kind.__bases__[1:]) for name, kind in errors.items()}
    assert defaults(CLIENT, "Errors") == bases


@pytest.mark.parametrize("row", table(CLIENT, "Ranks"), ids=lambda row: row[0])
def test_the_batches_of_each_rank(row):
    size, world_size, batch_size = map(int, re.findall(r"\d+", row[0]))
    options = {name: value == "True" for name, value in re.findall(r"(\w+)=(\w+)", row[0])}
    steps = steps_of(Case("sequential", size).plans(Cursor(), world_size=world_size, batch_size=batch_size, **options))
    for rank, cell in enumerate(row[1:]):
        assert [step[rank].indices for step in steps if rank < len(step)] == list(
            map(json.loads, cell.split("`")[1::2])
        )
