"""Samples, the steps that hold them, and steps on all ranks: through the routes and through `peek`."""

import argparse
import json
import os
import re
from collections import OrderedDict, defaultdict
from contextlib import ExitStack

import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler
from typer.testing import CliRunner

from batchwire import DataError, NotFoundError, RemoteLoader, SettingsError, StateError
from batchwire_server.cli.commands import app
from tests.support import get_json, http, wait_until
from tests.support.apps import looked_up
from tests.support.commands import invoke
from tests.support.loading import drawn


@pytest.fixture(scope="module")
def server():
    names = "noisy dirty billion dated mixed reweighted rows lanes lines more_lines scaled"
    with looked_up.serve(names, "--param", "factor") as server:
        yield server


@pytest.fixture(scope="module")
def get(server):
    with http(server.url) as client:

        def get(path, status=200, **query):
            answer = client.get(f"/v1/datasets/{path}", params=query)
            assert answer.status_code == status, answer.text
            return answer.json()

        yield get


@pytest.fixture
def peek(server):
    return lambda name, *flags: json.loads(invoke("peek", server.url, name, *flags, "--json"))


def job_named(server, name, ranks=1):
    """Its name comes with each rank's report, for which closing a loader waits only briefly."""

    def found():
        jobs = [one for one in get_json(server.url, "/v1/jobs")["jobs"] if one["name"] == name]
        return sum(sum(loader["states"].values()) for one in jobs for loader in one["loaders"]) == ranks and jobs

    (job,) = wait_until(found, what=f"the reports of {name!r}")
    return job["id"]


def trained(server, name, world_size=1, **settings):
    """Each sample's places, as real loaders get them."""
    places = defaultdict(list)
    for rank in range(world_size):
        with RemoteLoader(server.url, name, rank=rank, world_size=world_size, **settings) as loader:
            for step, indices in enumerate(drawn(loader)):
                for row, index in enumerate(indices):
                    places[index].append({"step": step, "rank": rank, "row": row})
    return defaultdict(list, {index: sorted(found, key=lambda one: [*one.values()]) for index, found in places.items()})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("noisy", {"shuffle": True, "max_tokens": 900, "world_size": 3}),
        ("noisy", {"sampler": "balanced", "batch_size": 500}),
        ("mixed", {"shuffle": True, "batch_size": 3, "world_size": 2}),
        ("rows", {"shuffle": True, "batch_size": 2}),
    ],
)
def test_the_steps_are_those_that_trainers_get(server, get, name, settings):
    places = trained(server, name, **settings)
    for index in range(6):
        assert get(f"{name}/samples/{index}/steps", **settings) == {"steps": places[index]}


@pytest.mark.parametrize(
    "settings", [{}, {"batch_size": 1, "world_size": 5}, {"batch_size": 2, "shuffle": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:The last step has too few samples")
def test_rows_are_those_of_batches_that_skip_samples_or_take_a_substitute(server, get, settings):
    places = trained(server, "dirty", **settings)
    for index in range(23):
        found = get(f"dirty/samples/{index}/steps", **settings)
        assert (found["steps"], "skipped" in found) == (places[index], index in looked_up.BAD)


def test_rows_past_the_batches_that_are_made_are_marked(server, get):
    body = {"dataset": "dirty", "batch_size": 2, "sampler": {"kind": "sequential", "index_list": [1, 2] * 20}}
    with http(server.url) as client:
        found = get("dirty/samples/2/steps", session=client.post("/v1/sessions", json=body).json()["id"])["steps"]
    assert [(one["row"], "unchecked" in one) for one in found] == [(0, False)] * 16 + [(1, True)] * 4


def test_one_of_a_billion(get):
    settings = {"shuffle": True, "world_size": 512, "epoch": 3}
    (found,) = get("billion/samples/999999999/steps", **settings)["steps"]
    assert get(f"billion/batches/{found['step']}", rank=found["rank"], **settings)["indices"][found["row"]] == 10**9 - 1


def test_what_has_no_steps_says_why(get):
    assert "is streamed" in get("lines/samples/0/steps", 404)["message"]
    assert "has 2,048" in get("noisy/samples/2048/steps", 404)["message"]
    assert get("noisy/samples/2047/steps", batch_size=1000, drop_last=True) == {"steps": [], "dropped": 1}


def test_a_sample_is_of_its_epoch(get):
    (field,) = get("dated/samples/1", epoch=3)["fields"].values()
    assert field["values"] == "sample 1 of epoch 3"


def test_peek_shows_a_sample_with_its_steps(server):
    output = invoke("peek", server.url, "noisy", "--sample", 21, "--world-size", 2, "--epoch", 1)
    assert "22 22" in output
    assert re.search(r"In epoch 1: 1 place\nstep +rank +row *\n +2 +1 +1", output)
    with pytest.raises(DataError, match="unreadable"):
        invoke("peek", server.url, "dirty", "--sample", 1)


def test_peek_shows_a_jobs_step_on_all_ranks(server, get, peek):
    settings = {"shuffle": True, "world_size": 3, "batch_size": 100, "name": "three"}
    with ExitStack() as stack:
        loaders = [stack.enter_context(RemoteLoader(server.url, "noisy", rank=rank, **settings)) for rank in (0, 2)]
        batches = [drawn(loader) for loader in loaders]
    job = job_named(server, "three", ranks=2)
    batches.insert(1, drawn(RemoteLoader(server.url, "noisy", rank=1, **settings | {"name": "other"})))
    ranks = peek("noisy", "--job", job, "--epoch", 0, "--step", 4)["ranks"]
    assert [(one["indices"], one["assumed"]) for one in ranks] == [(batches[at][4], at == 1) for at in range(3)]
    assert peek("noisy", "--job", job, "--epoch", 0, "--step", 4, "--rank", 2)["indices"] == batches[2][4]
    assert peek("noisy", "--job", job, "--epoch", 0, "--sample", batches[2][4][7])["steps"] == [
        {"step": 4, "rank": 2, "row": 7}
    ]
    output = invoke("peek", server.url, "noisy", "--job", job, "--epoch", 0, "--step", 4)
    assert re.search(rf"^ +1 +100 .* {batches[1][4][0]} .*assumed", output, re.MULTILINE)
    assert "All ranks are taken to have" in invoke("peek", server.url, "noisy", "--job", job, "--sample", 3)
    with pytest.raises(SettingsError, match="from 0 to 2"):
        peek("noisy", "--job", job, "--rank", 3)


def test_a_mix_is_looked_at_after_its_job_has_ended(server, peek):
    with RemoteLoader(server.url, "mixed", shuffle=True, batch_size=3, name="blend") as loader:
        batches = drawn(loader)
    job = job_named(server, "blend")
    assert peek("mixed", "--job", job, "--epoch", 0, "--step", 4, "--rank", 0)["indices"] == batches[4]


def test_peek_lists_a_rank_that_has_no_batch(server):
    output = invoke("peek", server.url, "dated", "--world-size", 8, "--no-even-batches", "--all-ranks")
    assert "on 8 ranks" in output
    assert output.count("There is no step 0") == 2


def saved(path, state):
    path.write_text(json.dumps(state))
    return path


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("noisy", {"shuffle": True, "bucket": True, "batch_size": 7, "seed": 2**63}),
        ("noisy", {"sampler": RandomSampler(range(90), True, 300), "max_tokens": 30}),
        ("scaled", {"params": {"factor": 3}, "batch_size": 1, "shuffle": True}),
        ("lines", {"shuffle": True, "batch_size": 2}),
        ("lanes", {"batch_size": 2}),
    ],
)
def test_peek_goes_on_from_a_state_that_a_resume_has_cut(server, peek, tmp_path, name, settings):
    def loader_from(state, **ranks):
        loader = RemoteLoader(server.url, name, **settings, **ranks)
        loader.load_state_dict(state) if state else loader.set_epoch(1)
        return loader

    with loader_from(None, rank=0, world_size=3) as loader:
        earlier, first = drawn(loader, 2), saved(tmp_path / "first.json", state := loader.state_dict())
    with loader_from(state, rank=1, world_size=2) as loader:
        resumed, second = drawn(loader, 2), saved(tmp_path / "second.json", state := loader.state_dict())
    with loader_from(state, rank=1, world_size=2) as loader:
        (following,) = drawn(loader, 1)
    assert peek(name, "--state", first, "--step", 1)["indices"] == earlier[1]
    assert peek(name, "--state", first, "--world-size", 2, "--rank", 1)["indices"] == resumed[0]
    assert [one["indices"] for one in peek(name, "--state", second, "--all-ranks")["ranks"]][1:] == [following]
    for flags in (["--state", second], ["--state", first, "--world-size", 2]):
        with pytest.raises(NotFoundError, match="no step 1"):
            peek(name, *flags, "--step", 1)
    with loader_from(state, rank=1, world_size=2) as loader, pytest.raises(NotFoundError, match="no step 1"):
        loader.peek(1)
    if state["version"] == 1:
        found = peek(name, "--state", second, "--sample", resumed[1][0])
        assert {"step": 3, "rank": 1, "row": 0} in found["steps"]
        assert found["first_step"] == 2


@pytest.mark.parametrize(("settings", "steps"), [({}, 6), ({"steps_per_epoch": 4}, 4), ({"steps_per_epoch": 9}, 8)])
def test_a_states_batch_is_the_next_that_its_loader_gives(server, peek, tmp_path, settings, steps):
    with RemoteLoader(server.url, "scaled", shuffle=True, **settings) as loader:
        drawn(loader, steps)
        if settings:
            loader.set_epoch(2)
        file = saved(tmp_path / "state.json", loader.state_dict())
        assert peek("scaled", "--state", file)["indices"] == drawn(loader, 1)[0]


def test_what_came_before_other_data_is_not_shown_from_todays(server, peek, tmp_path):
    def state_after(earlier, name, epoch=0, **settings):
        with RemoteLoader(server.url, earlier, **settings) as loader:
            loader.set_epoch(epoch)
            drawn(loader, 2)
            state = loader.state_dict()
        with RemoteLoader(server.url, name, **settings) as loader:
            loader.load_state_dict(state, strict=False)
            drawn(loader, 1)
            return saved(tmp_path / "state.json", loader.state_dict())

    with pytest.raises(NotFoundError, match="other settings or other data"):
        peek("more_lines", "--state", state_after("lines", "more_lines", shuffle=True), "--step", 1)
    with pytest.raises(StateError, match="changed after epoch 0"):
        peek("reweighted", "--state", state_after("mixed", "reweighted", epoch=1), "--epoch", 0)


def test_a_trainers_folder_and_an_earlier_epoch(server, tmp_path):
    with RemoteLoader(server.url, "scaled") as loader:
        loader.set_epoch(2)
        drawn(loader, 1)
        saved(tmp_path / "trainer_state.json", {"stateful_callbacks": {"loader": loader.state_dict()}})
    own, earlier = (
        CliRunner().invoke(app, ["peek", server.url, "scaled", "--state", str(tmp_path), *flags])
        for flags in ([], ["--epoch", "1"])
    )
    assert "epoch 2, step 1" in own.stdout and not own.stderr
    assert "says nothing of the epochs before" in earlier.stderr


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_state_is_found_in_a_checkpoint_whose_objects_are_never_built(server, peek, tmp_path, is_zip):
    with RemoteLoader(server.url, "noisy", shuffle=True) as loader:
        other, _ = loader.state_dict(), drawn(loader, 3)
        state = loader.state_dict()
    rest = {"model": torch.nn.Linear(2, 2), "args": argparse.Namespace(a={1}), "hook": Touches(tmp_path / "built")}
    file = tmp_path / "last.ckpt"
    torch.save({**rest, "loops": OrderedDict(fit=[state])}, file, _use_new_zipfile_serialization=is_zip)
    assert peek("noisy", "--state", file)["step"] == 3
    assert not (tmp_path / "built").exists()
    torch.save({"train": state, "val": [other]}, file)
    with pytest.raises(StateError, match=r"--state-key: train, val\.0"):
        peek("noisy", "--state", file)
    assert peek("noisy", "--state", file, "--state-key", "train")["step"] == 3


def test_a_state_that_cannot_be_followed_is_refused(server, peek, tmp_path):
    with RemoteLoader(server.url, "scaled", sampler=WeightedRandomSampler([1] * 24, 24)) as loader:
        drawn(loader, 1)
        weighted = saved(tmp_path / "weighted.json", loader.state_dict())
    with RemoteLoader(server.url, "noisy") as loader:
        other = saved(tmp_path / "other.json", loader.state_dict() | {"sampler": None})
    (tmp_path / "cut.pt").write_bytes(b"\x80\x02}q")
    for file, words in {
        weighted: "the trainer's own",
        other: "fingerprint",
        saved(tmp_path / "none.json", {"a": [1]}): "holds nothing",
        tmp_path / "cut.pt": "is damaged",
        tmp_path / "absent": "Cannot read",
        tmp_path: "is a folder",
    }.items():
        with pytest.raises(StateError, match=words):
            peek("scaled", "--state", file)
