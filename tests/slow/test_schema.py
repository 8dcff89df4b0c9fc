"""schemathesis on the server's own OpenAPI spec. BATCHWIRE_TEST_EXAMPLES makes the run longer."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import CHECKS, load_all_checks

from tests.support import Server, http
from tests.support.apps.deployed import targets
from tests.support.raw_http import MSGPACK, frames

EXAMPLES = int(os.environ.get("BATCHWIRE_TEST_EXAMPLES", 25))
BOUNDED = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
REAL_NAMES = {"name": "tokens", "dataset": "tokens", "id": "known", "attribute": "classes"}
CONFORMANCE = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


@pytest.fixture(scope="module")
def server():
    limits = "--max-draws", 100_000, "--max-batch-size", 5000, "--max-sessions", 10**6
    with Server(*targets("tokens", "numbers"), "--workers", 1, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with http(server.url) as client:
        yield client


@pytest.fixture(autouse=True)
def _nothing_failed_inside_a_stream(server):
    """Once a stream has its 200, a fault shows only in the log."""
    seen = len(server.output)
    yield
    assert "Traceback" not in server.output[seen:]


def a_job(client):
    client.get("/v1/sessions/known/epochs/0", params={"stop": 1}).raise_for_status()
    return client.get("/v1/jobs").json()["jobs"][0]["id"]


def test_no_request_from_the_spec_gets_a_500_or_an_undocumented_answer(server, client, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    load_all_checks()
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 12
    for operation in operations:
        statuses = set()

        @BOUNDED
        @given(
            case=st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]),
            known=st.sampled_from([True, True, True, False]),
        )
        def check(case, known):
            # Generated names find only the 404, so most requests get real ones.
            client.post("/v1/sessions", json={"dataset": "tokens", "id": "known"})
            names = REAL_NAMES | ({"id": a_job(client)} if case.path.startswith("/v1/jobs/") else {})
            for values in (case.path_parameters, case.query, case.body) if known else ():
                for key, name in names.items():
                    if isinstance(values, dict) and key in values and (key != "id" or values is not case.body):
                        values[key] = name
                if isinstance(values, dict):
                    values.pop("params", None)  # No dataset here takes any.
            response = case.call(base_url=server.url)
            statuses.add(response.status_code)  # noqa: B023
            case.validate_response(response, checks=CHECKS.get_by_names(CONFORMANCE))

        check()
        assert min(statuses) < 300, f"{operation.label} was only ever refused"


# The spec cannot say which values go together, so these requests are made to get past validation.
_COUNTS = st.integers(0, 40) | st.sampled_from([199, 200, 201, 4096, 65_536, 2**31, 2**47, 2**53])
_SIZES = st.none() | _COUNTS.map(lambda count: max(count, 1))
_CUT = {"batch_size": _SIZES, "max_tokens": _SIZES, "bucket": st.booleans(), "drop_last": st.booleans()}
_WORLDS = st.sampled_from([1, 2, 3, 7, 300, 65_536])
_DRAWN = {"num_samples": _SIZES, "replacement": st.booleans()}
_WEIGHTS = st.lists(st.floats(0, 1.7e308), min_size=1, max_size=2).map(lambda few: few * (200 // len(few)))
_SAMPLERS = st.one_of(
    st.sampled_from([None, "balanced", "backwards", "pairs"]),
    st.fixed_dictionaries({"kind": st.sampled_from(["random", "sequential"])}, optional={"size": _COUNTS, **_DRAWN}),
    st.fixed_dictionaries({"kind": st.just("subset"), "indices": st.lists(st.integers(0, 199), max_size=9)}),
    st.fixed_dictionaries({"kind": st.just("weighted"), "weights": _WEIGHTS}, optional=_DRAWN),
)


@st.composite
def plausible_requests(draw):
    body = draw(st.fixed_dictionaries({"sampler": _SAMPLERS}, optional={**_CUT, "even_batches": st.booleans()}))
    world_size = draw(_WORLDS)
    body.update(dataset="tokens", world_size=world_size, rank=draw(st.sampled_from([0, world_size - 1])))
    cut = st.none() | st.fixed_dictionaries({}, optional={**_CUT, "world_size": _WORLDS})
    cursor = draw(st.fixed_dictionaries({}, optional={"epoch": _COUNTS, "cut": cut, "origin": cut}))
    if draw(st.booleans()):
        cursor["cut_step"], cursor["step"] = sorted([draw(_COUNTS), draw(_COUNTS)])
        cursor["cut_draw"], cursor["consumed"] = sorted([draw(_COUNTS), draw(_COUNTS)])
    start = draw(st.none() | _COUNTS)
    stop = min((cursor.get("step", 0) if start is None else start) + 2, 2**53)
    return {**body, "cursor": cursor, "start": start, "stop": stop}


@settings(BOUNDED, max_examples=10 * EXAMPLES)
@given(plausible_requests())
def test_any_settings_and_cursor_give_a_refusal_or_a_stream_that_ends(client, body):
    response = client.post("/v1/sessions", json=body, headers=MSGPACK)
    assert response.status_code < 500
    if response.is_success:
        last = frames(response.content)[-1]
        assert last["type"] == "end" or last["code"] in ("settings", "state", "limit", "not_found")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b'{"dataset": "tokens"',
        b'{"dataset": "\\ud800"}',
        b'{"dataset": "tokens", "\\ud800": 1}',
        b'{"dataset": "tokens", "sampler": "\\ud800"}',
        b'{"dataset": "tokens", "heartbeat": NaN}',
        b'{"dataset": "tokens", "seed": 1e999}',
        b'{"dataset": "tokens", "seed": ' + b"9" * 5000 + b"}",
        b'{"dataset": "tokens", "cursor": {"fingerprint": "\\ud800"}}',
        b'{"dataset": "tokens", "sampler": {"kind": "subset", "indices": [%d]}}' % 2**64,
        b'{"dataset": "tokens", "sampler": {"kind": "subset", "indices": "\\u00e9"}}',
        b'{"dataset": "tokens", "sampler": {"kind": "weighted", "weights": [1%s]}}' % (b"0" * 400),
    ],
    ids=lambda body: repr(body[-30:]),
)
def test_json_that_no_generator_writes_is_refused(client, body):
    response = client.post("/v1/sessions", content=body, headers={"Content-Type": "application/json"})
    assert 400 <= response.status_code < 500 and response.json()["message"]
