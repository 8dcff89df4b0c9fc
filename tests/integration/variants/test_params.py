"""Served functions with arguments. A build takes seconds, so the tests share a few variants."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from urllib.parse import quote

import pytest
import torch
import torch.distributed.checkpoint as dcp

from batchwire import DataError, RemoteLoader, SettingsError, StateError, UnavailableError
from tests.support import Server, assert_same, get_json, is_gone, running, wait_until
from tests.support.apps import variants
from tests.support.faults import indices_of, warnings_logged

SMALL, LARGE, SEEDED = {"size": 2}, {"size": 8, "count": 40}, {"size": 3, "seed": 7}
FLAGS = "--arg", "root=s3cret", "--param", "size", "--param", "count", "--param", "seed", "--workers", 1


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    targets = [f"{variants.__file__}:{name}" for name in ("train", "flow", "blend")]
    folder = tmp_path_factory.mktemp("builds")
    main = Server(*targets, *FLAGS, "--share-mb", 16, env={"BUILDS": str(folder)})
    main.folder = folder
    with running(main, Server(*targets, *FLAGS, "--max-variants", 1, "--variant-timeout", 3)) as both:
        yield both


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def remote(server):
    made = []

    def make(params=None, name="train", **options):
        made.append(RemoteLoader(server.url, name, params=params, **options))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


def builds(server, size):
    return (server.folder / "builds").read_text().split().count(str(size))


def listed(server):
    return [one["params"] for target in get_json(server.url, "/v1/variants") for one in target["variants"]]


def sizes(batches):
    return [batch["pixels"].shape[1] for batch in batches]


def epoch_of(loader, epoch):
    loader.set_epoch(epoch)
    return list(loader)


def test_ranks_and_jobs_share_one_build_that_stalls_nobody(server, remote):
    (gate := server.folder / "wait-2").touch()
    ranks = [remote(SMALL, rank=rank, world_size=2, timeout=2, retry_for=0) for rank in range(2)]
    with ThreadPoolExecutor() as threads:
        try:
            loops = [threads.submit(list, loader) for loader in ranks]
            wait_until(lambda: builds(server, 2), 90)
            assert sizes(remote()) == [4] * 6
            assert not any(loop.done() for loop in loops)
        finally:
            gate.unlink()
        batches = [batch for loop in loops for batch in loop.result()]
    assert sorted(indices_of(batches)) == list(range(24))
    assert sizes(batches) == sizes(remote(SMALL, seed=5)) == [2] * 6
    assert builds(server, 2) == 1


def test_a_parameter_at_its_default_is_no_variant(server, remote):
    assert_same(list(remote({"size": 4})), list(remote()))
    assert builds(server, 4) == 1
    remote().load_state_dict(remote({"size": 4}).state_dict())


def test_a_fixed_argument_is_used_and_never_shown(server, remote):
    loader = remote(SMALL)
    assert loader.peek()["root"] == ["s3cret"] * 4
    shown = [get_json(server.url, path) for path in ("/v1/variants", "/v1/server", "/v1/sessions")]
    assert "s3cret" not in repr([shown, loader.state_dict(), server.output])


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("train", {"closed": 1}, "start the server with --param closed. Open now: size, count"),
        ("train", {"root": "/\udcff"}, "fixes root of 'train' with --arg.*--param root"),
        ("train", {"szie": 1}, "no argument 'szie'.*It takes root, size, count, closed"),
        ("flow", {}, "needs the argument size. Pass it with params="),
    ],
)
def test_a_refused_parameter_names_the_flag(remote, name, params, message):
    with pytest.raises(SettingsError, match=message):
        remote(params, name).peek()


def test_a_change_that_fails_leaves_the_loader_as_it_was(server, remote):
    loader = remote(SMALL)
    list(loader)
    with pytest.raises(SettingsError, match="--param closed"):
        loader.set_params(closed=1)
    with pytest.raises((SettingsError, DataError), match=r"(?s)in train.*a crop has no negative size"):
        loader.set_params(size=-1)
    assert_same(list(loader), epoch_of(remote(SMALL), 1))
    assert {"size": -1} not in listed(server)


def test_a_changed_loader_equals_one_that_was_made_so(remote):
    loader = remote(SMALL, seed=3)
    first = []
    for step, batch in enumerate(loader):
        first.append(batch)
        if step == 1:
            loader.set_params(**LARGE)
            assert len(loader) == 6
    assert_same(first, list(remote(SMALL, seed=3)))
    assert (len(loader), len(loader.dataset)) == (10, 40)
    assert_same(list(loader), epoch_of(remote(LARGE, seed=3), 1))
    assert sizes([loader.peek()]) == [8]


def through_dcp(state, loader, folder):
    dcp.save({"loader": state}, checkpoint_id=folder, no_dist=True)
    dcp.load({"loader": loader}, checkpoint_id=folder, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}], ids=["epochs", "counted"])
def test_a_run_with_a_change_resumes_at_any_step(remote, options, tmp_path):
    def run(loader, first, at_step=lambda: None):
        for epoch in range(first, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                if (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (0, 2):
                    loader.set_params(**LARGE)
                at_step()
                yield batch

    loader, states = remote(SMALL, **options), []
    whole = list(run(loader, 0, lambda: states.append(loader.state_dict())))
    assert sizes(whole) == ([2] * 4 + [8] * 8 if options else [2] * 6 + [8] * 20)
    for taken, state in enumerate(states, 1):
        resumed = remote(SMALL, **options)
        if taken % 5:
            torch.save(state, file := io.BytesIO())
            resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        else:
            through_dcp(state, resumed, tmp_path / str(taken))
        assert_same(list(run(resumed, state["epoch"])), whole[taken:], f"after {taken}")


def resumed_from(loader, fresh):
    fresh.load_state_dict(loader.state_dict())
    return fresh


@pytest.mark.parametrize(("name", "change"), [("train", LARGE), ("train", SEEDED), ("flow", {"size": 3})])
def test_a_change_at_the_last_step_does_not_bring_the_epoch_back(remote, name, change):
    loader, steps = remote(SMALL, name), len(list(remote(SMALL, name)))
    for step, _ in enumerate(loader, 1):
        if step == steps:
            loader.set_params(**change)
            state, resumed = loader.state_dict(), resumed_from(loader, remote(SMALL, name))
    assert state["epoch"] == 0
    assert epoch_of(resumed, 0) == []
    assert_same(epoch_of(resumed, 1), epoch_of(remote(change, name), 1))
    assert_same(epoch_of(loader, 0), list(remote(change, name)))


def test_a_seed_that_is_changed_after_a_resume_applies_as_in_an_unbroken_run(remote):
    list(loader := remote(SMALL))
    for one in (resumed_from(loader, remote(SMALL)), loader):
        one.set_params(**SEEDED)
        assert_same(list(one), epoch_of(remote(SEEDED), 1))

    next(iter(loader := remote(SMALL)))
    resumed = resumed_from(loader, remote(SMALL))
    with pytest.raises(StateError, match=r"(?s)seed was 0, and is 7.*set_epoch\(1\) before"):
        resumed.set_params(**SEEDED)
    resumed.set_epoch(1)
    resumed.set_params(**SEEDED)
    assert_same(list(resumed), epoch_of(remote(SEEDED), 1))


def test_a_state_after_a_break_and_a_change_keeps_the_rest_of_the_epoch(remote):
    loader = remote(SMALL)
    first = list(islice(loader, 2))
    loader.set_params(**LARGE)
    assert len(loader) == 10
    resumed = resumed_from(loader, remote(SMALL))
    assert_same(first + list(resumed), list(remote(SMALL)))
    assert_same(list(resumed), list(loader))


@pytest.mark.parametrize(("change", "reason"), [(SMALL | {"count": 24}, "had 40 samples"), (SEEDED, "seed was 0")])
def test_counted_data_that_cannot_keep_its_place_begins_its_next_epoch(remote, caplog, change, reason):
    loader = remote(LARGE if "count" in change else SMALL, steps_per_epoch=4)
    list(loader)
    loader.set_params(**change)
    assert_same(list(loader), epoch_of(remote(change), 1)[:4])
    (line,) = warnings_logged(caplog)
    assert "the rest of the data's epoch 0 is left out" in line and reason in line


def test_a_counted_epoch_can_be_taken_again_after_a_change(remote):
    loader = remote(SMALL, steps_per_epoch=4)
    before = epoch_of(loader, 2)
    loader.set_epoch(2)
    loader.set_params(size=4)
    again = list(loader)
    assert (indices_of(again), sizes(again)) == (indices_of(before), [4] * 4)


def test_a_mix_keeps_its_parts_places_through_a_change_of_weights(remote):
    loader = remote(name="blend")
    first = torch.cat(list(loader))
    resumed = resumed_from(loader, remote(name="blend"))
    resumed.set_epoch(1)
    for one in (loader, resumed):
        one.set_params(size=3)
    later = resumed_from(loader, remote(name="blend"))
    second = list(loader)
    assert_same(list(resumed), second)
    assert_same(list(later), second)
    assert [int((one >= 100).sum()) for one in (first, torch.cat(second))] == [8, 12]
    assert len(torch.cat([first, *second]).unique()) == 32
    assert_same(epoch_of(loader, 0), list(remote({"size": 3}, "blend")))


def test_a_pickled_loader_keeps_its_change(remote):
    loader = remote(SMALL)
    list(loader)
    loader.set_params(**LARGE)
    with pickle.loads(pickle.dumps(loader)) as copy:
        assert_same(list(copy), epoch_of(remote(LARGE), 1))


def test_a_state_of_other_parameters_needs_strict_off(remote, caplog):
    loader = remote(SMALL)
    first = list(islice(loader, 2))
    other = remote()
    with pytest.raises(StateError, match=r"(?s)the parameter size was 2, and is the default.*strict=False"):
        other.load_state_dict(loader.state_dict())
    other.load_state_dict(loader.state_dict(), strict=False)
    assert any("the parameter size was 2" in line for line in warnings_logged(caplog))
    rest = list(other)
    assert (sizes(rest), sorted(indices_of(first + rest))) == ([4] * 4, list(range(24)))


def test_variants_share_no_batch_and_no_fingerprint(server, remote):
    """The same seed and the same indices, on a server that shares work."""
    one, other = list(remote(seed=11)), list(remote(SMALL, seed=11))
    assert indices_of(one) == indices_of(other)
    assert (sizes(one), sizes(other)) == ([4] * 6, [2] * 6)
    paths = "/v1/datasets/train", f"/v1/datasets/train?params={quote(json.dumps(SMALL))}"
    assert len({get_json(server.url, path)["fingerprint"] for path in paths}) == 2


def test_a_stream_changes_between_epochs_and_resumes(remote):
    loader = remote(SMALL, "flow")
    assert_same(list(loader), list(variants.flow(2)))
    loader.set_params(size=3)
    assert_same(list(islice(loader, 1)), list(variants.flow(3))[:1])
    resumed = remote(SMALL, "flow")
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(variants.flow(3))[1:])


def test_replicas_build_alike_and_a_variant_is_bounded_and_dropped(servers, remote):
    tight = servers[1]
    before, expected = set(tight.family()), list(remote(SMALL))
    with RemoteLoader([one.url for one in servers], "train", params=SMALL) as loader:
        assert_same(list(loader), expected)

    with RemoteLoader(tight.url, "train", params=SMALL) as first:
        assert_same(list(first), expected)
        own = set(tight.family()) - before
        assert own and listed(tight) == [SMALL]
    with RemoteLoader(tight.url, "train", params={"count": 10**9}, batch_size=64, prefetch=1) as endless:
        next(loop := iter(endless))
        assert listed(tight) == [{"count": 10**9}]
        wait_until(lambda: all(map(is_gone, own)))
        with pytest.raises(UnavailableError, match="max_variants=1"):
            RemoteLoader(tight.url, "train", params=SMALL, retry_for=0).peek()
        loop.close()
    wait_until(lambda: not listed(tight) and set(tight.family()) == before, what="the idle variant to go")
