"""Batches, samples and statistics as JSON, from a real server."""

import json

import pytest
import torch

from batchwire import RemoteLoader
from tests.support import assert_same, http
from tests.support.loading import serve_inspected


@pytest.fixture(scope="module")
def server():
    with serve_inspected("words augmented pictures odd marked skipping failing slow huge given empty") as server:
        yield server


@pytest.fixture
def get(server):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def get(path, status=200, **query):
        response = client.get(f"/v1/datasets/{path}", params=query)
        assert response.status_code == status, response.text
        return json.loads(response.content.decode(), parse_constant=refuse)

    with http(server.url) as client:
        yield get


def as_batch(document):
    fields = document["fields"].items()
    return {path: torch.tensor(field["values"], dtype=getattr(torch, field["dtype"])) for path, field in fields}


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 7},
        {"batch_size": 4, "shuffle": True, "seed": 2**63 + 5, "rank": 2, "world_size": 3},
        {"batch_size": 8, "sampler": "balanced", "drop_last": True},
        {"max_tokens": 40, "shuffle": True},
    ],
)
def test_json_is_the_very_batch_that_a_trainer_gets(server, get, settings):
    with RemoteLoader(server.url, "augmented", **settings) as loader:
        loader.set_epoch(3)
        trained = [(batch, loader.last.indices) for batch in loader]
    assert len(trained) > 3
    for step, (batch, indices) in enumerate(trained):
        document = get(f"augmented/batches/{step}", epoch=3, rich=step % 2, **settings)
        assert (document["indices"], document["steps"], document["truncated"]) == (indices, len(trained), False)
        assert_same(as_batch(document), batch)
    assert "no step" in get(f"augmented/batches/{len(trained)}", 404, epoch=3, **settings)["message"]


def test_inspecting_moves_no_cursor_and_no_counter(server, get):
    with RemoteLoader(server.url, "augmented", batch_size=5, shuffle=True) as loader:
        expected = list(loader)
    with http(server.url) as client:
        session = client.post("/v1/sessions", json={"dataset": "augmented", "batch_size": 5, "shuffle": True}).json()
        assert_same(as_batch(get("augmented/batches/7", session=session["id"])), expected[7])
        get("augmented/batches/2", session=session["id"], epoch=9)
        after = client.get(f"/v1/sessions/{session['id']}").json()
        assert [after[key] for key in ("epoch", "step", "totals")] == [0, 0, session["totals"]]
        client.delete(f"/v1/sessions/{session['id']}")

        with RemoteLoader(server.url, "augmented", batch_size=5, shuffle=True) as loader:
            got = []
            for batch in loader:
                got.append(batch)
                state = loader.state_dict()
                (listed,) = client.get("/v1/sessions").json()
                get("augmented/batches/9", session=listed["id"], epoch=len(got), rich=True)
                get("augmented/samples/3")
                get("augmented/stats")
                assert loader.state_dict() == state
    assert_same(got, expected)


def test_a_large_batch_is_small_by_default_and_says_that_it_is_cut(get):
    document = get("pictures/batches/0")
    pixels, labels = document["fields"].values()
    assert len(json.dumps(document)) < 30_000
    assert (document["truncated"], pixels["truncated"], labels["truncated"]) == (True, True, False)
    assert (pixels["shape"], pixels["min"], pixels["max"]) == ([64, 3, 224, 224], 0, 255)
    assert "thumbnails" not in pixels
    assert not get("pictures/batches/0", batch_size=1, limit=3 * 224 * 224)["truncated"]


def test_nan_and_infinity_are_valid_json(get):
    floats, integers = get("odd/batches/0", rich=True)["fields"].values()
    assert floats["values"] == [["NaN", "Infinity"], ["-Infinity", 0.5]]
    assert (floats["nans"], floats["min"], floats["max"]) == (1, "-Infinity", "Infinity")
    assert integers["values"] == [2**63 - 1, -(2**63)]


def test_a_window_of_a_field_is_given_for_a_batch_and_for_a_sample(get):
    (field,) = get("pictures/batches/0", field="pixel_values", window="61:62,:,223:,220:222")["fields"].values()
    assert field["window"] == [[61, 62], [0, 3], [223, 224], [220, 222]]
    assert field["values"] == [[[[0, 0]], [[255, 255]], [[0, 0]]]]
    assert get("words/samples/5", field="0", window="5:")["fields"]["0"]["values"] == [6, 7]
    assert "Name it with field" in get("words/samples/5", 422, window="5:")["message"]
    assert "window" in get("words/batches/0", 422, field="0", window="5")["message"]
    for route in ("words/samples/5", "words/batches/0"):
        assert "no field 'other'" in get(route, 404, field="other")["message"]


def test_rich_adds_text_padding_and_classes(get):
    document = get("words/batches/0", rich=True)
    tokens = document["fields"]["0"]["tokens"]
    assert document["padding_share"] == 15 / 42
    assert document["labels"] == ["fourth", "plain", "plain", "plain", "fourth", "plain"]
    assert (tokens["real"][0], tokens["pieces"][0]) == ([1, 1] + [0] * 5, ["the", "cat"] + [None] * 5)
    assert tokens["text"][5] == "the cat sat on a mats"
    assert get("words/samples/1", rich=True)["fields"]["0"]["tokens"]["text"] == ["the cat sat"]


def test_bad_samples_are_told(get):
    assert [get("skipping/batches/0")[key] for key in ("indices", "skipped")] == [[0, 1, 2], [3]]
    assert "Sample 3" in get("failing/batches/0", 424)["message"]
    assert "has 8" in get("failing/samples/8", 404)["message"]


def test_text_that_is_not_unicode_breaks_no_route(get):
    assert get("marked")["label_names"][0].endswith("\\udc80")
    assert get("marked/stats")["labels"]["counts"][0]["name"].endswith("\\udc80")
    assert get("marked/batches/0", rich=True)["labels"][0].endswith("\udc80")


def test_stats_of_a_small_dataset_are_exact(get):
    while (stats := get("words/stats"))["lengths"]["counted"] < 60:  # Each request goes on where the last stopped.
        pass
    assert [tuple(one.values()) for one in stats["labels"]["counts"]] == [("plain", 45), ("fourth", 15), ("unused", 0)]
    assert stats["lengths"] == {
        "counted": 60,
        "min": 2,
        "median": 4,
        "p95": 7,
        "max": 7,
        "mean": 4.5,
        "bins": [{"low": length, "high": length, "count": 10} for length in range(2, 8)],
        "field": "0",
        "guess": False,
    }


def test_stats_of_a_huge_dataset_are_sampled_across_its_cycles(get):
    stats = get("given/stats")
    for counted, parts in (
        (stats["labels"]["counted"], stats["labels"]["counts"]),
        (
            stats["lengths"]["counted"],
            stats["lengths"]["bins"],
        ),
    ):
        assert counted <= 1_000_000
        assert [part["count"] / counted for part in parts] == pytest.approx([0.25] * 4, abs=0.001)
    lengths = get("huge/stats")["lengths"]
    assert 20 < lengths["counted"] == sum(part["count"] for part in lengths["bins"]) <= 2000


def test_slow_samples_are_measured_for_seconds_only(get):
    assert 0 < get("slow/stats")["lengths"]["counted"] < 700


@pytest.mark.parametrize(
    ("name", "part", "reason"),
    [
        ("huge", "labels", "--label"),
        ("pictures", "lengths", "images"),
        ("failing", "lengths", "no sequence"),
        ("empty", "lengths", "empty"),
    ],
)
def test_stats_say_why_a_part_is_missing(get, name, part, reason):
    stats = get(f"{name}/stats")
    assert stats[part] is None
    assert reason in stats["missing"][part]
