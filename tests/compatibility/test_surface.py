"""Every released export, argument, command, flag, route and metric is still there. Today's code may add to them."""

import re

import pytest

from tests.support import http
from tests.support.release import catalog
from tests.support.release.programs import surface
from tests.support.release.programs.recording import as_released
from tests.support.release.versions import RELEASES


def lost(old, new, path=""):
    """The paths at which `new` lacks or changes something of `old`. A key that only `new` has is no loss."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}/{key}" for key in old if key not in new]
        return missing + [one for key in old if key in new for one in lost(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), path)
    if isinstance(old, set) and isinstance(new, set):
        return [f"{path}/{item}" for item in sorted(old - new)]
    return [] if old == new else [f"{path}: {old!r} became {new!r}"]


def from_both(versions, read):
    with http(versions[0].url) as old, http(versions[1].url) as new:
        return read(old), read(new)


@pytest.fixture(scope="module")
def flags(versions):
    return [version.python.call(surface.flags) for version in versions]


def test_exports_and_their_arguments(versions):
    old, new = (version.python.call(surface.exports) for version in versions)
    assert {"batch_size", "retry_for"} < old["batchwire.RemoteLoader"].keys()
    for name, parameters in old.items():
        for parameter, facts in (new.get(name) or {}).items() if parameters else ():
            assert parameter in parameters or not facts["required"], f"{name} now requires {parameter}"
    for parameters in filter(None, old.values()):
        for facts in parameters.values():  # An argument may become optional, or be taken by position too.
            if facts["required"]:
                del facts["required"], facts["default"]
            if facts["position"] is None:
                del facts["position"]
    assert lost(old, new) == []


def test_commands_and_flags(flags):
    assert {"--json", "--batch-size", "--no-shuffle"} < flags[0]["bench"]
    assert lost(*flags) == []


@pytest.mark.parametrize("versions", list(RELEASES)[:1], indirect=True)
def test_the_toml_files_set_every_key_of_the_first_release(flags):
    keys = {"ray", *catalog.read_toml(catalog.SERVED / "server_keys.toml")["server"]}
    keys.update(*catalog.read_toml(catalog.SERVED / "dataset_keys.toml")["datasets"].values())
    named = {flag[2:].replace("-", "_") for flag in flags[0]["serve"] - {"--help", "--auth"}}
    assert {name for name in named if name.removeprefix("no_") not in keys} - keys == set()


def test_routes_with_their_parameters_and_fields(versions):
    def read(client):
        document = client.get("/openapi.json").json()

        def fields(schema, prefix):
            """The dotted name of each property, at any depth."""
            if isinstance(schema, list):
                return {name for item in schema for name in fields(item, prefix)}
            if not isinstance(schema, dict):
                return set()
            if "$ref" in schema:
                return fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], prefix)
            own = {f"{prefix}.{name}": value for name, value in schema.get("properties", {}).items()}
            others = [value for key, value in schema.items() if key != "properties"]
            return {*own, *fields(others, prefix), *(name for key in own for name in fields(own[key], key))}

        return {
            f"{method} {re.sub(r'{.+?}', '{}', path)}": {
                *(one["name"] for one in operation.get("parameters", ()) if one["in"] != "path"),
                *fields(operation.get("requestBody"), "request"),
                *fields(operation["responses"], "response"),
            }
            for path, operations in document["paths"].items()
            for method, operation in operations.items()
        }

    old, new = from_both(versions, read)
    assert {"request.cursor.epoch", "response.id"} < old["post /v1/sessions"]
    assert lost(old, new) == []


@pytest.mark.parametrize("name", ["tokens", "nested", "reviews", "measures", "cropped", "mixed", "rows"])
def test_what_the_json_routes_say_of_a_dataset(versions, name):
    def read(client):
        paths = ("", "/stats", "/samples/2", "/batches/1?batch_size=2&epoch=1")
        answers = {path: client.get(f"/v1/datasets/{name}{path}").raise_for_status().json() for path in paths}
        return {**answers, "": as_released(answers[""])}

    assert lost(*from_both(versions, read)) == []


def test_statuses_and_error_codes(versions):
    def read(client):
        pages = ("/", "/docs", "/healthz", "/readyz", "/metrics", "/v1/server", "/v1/sessions")
        refused = [
            client.get("/v1/datasets/absent"),
            client.get("/v1/sessions/absent"),
            client.put("/v1/sessions"),
            client.post("/v1/sessions", json={"dataset": "tokens", "no_such_key": 1}),
            client.post("/v1/sessions", json={"dataset": "tokens", "cursor": {"epoch": 0, "fingerprint": "other"}}),
            client.get("/v1/datasets/broken/samples/22"),
        ]
        codes = [(answer.status_code, answer.json()["code"]) for answer in refused]
        return {page: client.get(page).status_code for page in pages}, codes

    old, new = from_both(versions, read)
    assert new == old


def test_metrics(versions):
    old, new = from_both(versions, lambda client: set(re.findall(r"# TYPE (.+)", client.get("/metrics").text)))
    assert old
    assert lost(old, new) == []
