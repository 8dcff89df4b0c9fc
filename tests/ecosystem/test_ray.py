import re
import shutil
import subprocess
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch

from batchwire import RemoteLoader
from tests.support import (
    Server,
    assert_same,
    batchwire_command,
    free_port,
    get_json,
    is_gone,
    recording,
    recording_streams,
    wait_until,
)
from tests.support.apps import iterables, variants
from tests.support.contract import Contract
from tests.support.ray_cluster import RayCluster
from tests.support.scaling import APP, NAMES, assert_same_epoch, epoch, server

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def cluster():
    with RayCluster() as running:
        running.nodes = [running.add_node(cpus=1), running.add_node(cpus=1)]
        yield running


@pytest.fixture(scope="module")
def on_ray(cluster, tmp_path_factory):
    """Its code is broken on disk once it has started, so every later actor must run what Ray shipped."""
    folder = tmp_path_factory.mktemp("code")
    shutil.copy(APP, folder / "shipped.py")
    (folder / "guarded.py").write_text(f"data = range(int(open({str(folder / 'size')!r}).read()))")
    (folder / "size").write_text("10")
    (folder / "lanes.py").write_text(f"{Path(iterables.__file__).read_text()}FAULTS = {str(folder)!r}")
    targets = [*(f"shipped.py:{name}" for name in (*NAMES, "stuck")), "guarded:data", "lanes:three", "lanes:noisy"]
    shutil.copy(variants.__file__, folder / "sized.py")
    targets += [recording.FOLDER / "streams.toml", "sized.py:flow"]
    flags = ["--ray", cluster.address, "--min-workers", 2, "--batch-timeout", 10, "--param", "size"]
    flags += ["--variant-timeout", 3]
    with Server(*targets, *flags, env=cluster.env, cwd=folder) as running:
        (folder / "shipped.py").write_text(APP.read_text() + "raise SystemExit('not the shipped code')")
        yield running


@pytest.fixture
def url(on_ray):
    return on_ray.url


def workers(running):
    return get_json(running.url, "/v1/server")["workers"]


class TestRay(Contract):
    pass


@pytest.mark.filterwarnings("ignore:.*worker processes in total")
def test_lanes_run_on_a_full_cluster_and_are_replaced(on_ray):
    wait_until(lambda: workers(on_ray) == 2, 120)
    with RemoteLoader(on_ray.url, "three") as loader:
        for number in range(2):
            iterables.three.dataset.set_epoch(number)
            assert_same(list(loader), list(iterables.three))
    before = len(on_ray.output)
    (fault := on_ray.cwd / "kill-5000").touch()
    with RemoteLoader(on_ray.url, "noisy") as loader:
        numbers = torch.cat([batch["number"] for batch in islice(loader, 1200)])
    assert sorted(numbers.tolist()) == list(range(6000))
    assert not fault.exists()
    assert "on lane 0 of epoch 0 of 'noisy'" in on_ray.output[before:]


def test_a_variant_is_built_on_a_full_cluster_from_the_shipped_code(on_ray):
    wait_until(lambda: workers(on_ray) == 2, 120)
    (on_ray.cwd / "sized.py").write_text("raise SystemExit('not the shipped code')")
    with RemoteLoader(on_ray.url, "flow", params={"size": 3}) as loader:
        assert_same(list(loader), list(variants.flow(3)))
    wait_until(lambda: not get_json(on_ray.url, "/v1/server")["variants"], 60)


@pytest.mark.parametrize("title", ["packed rows", "max_tokens", "new weights and added shards"])
def test_shards_give_their_recorded_orders_and_states(url, title):
    case = recording.read("golden_streams.json")[title]
    assert recording_streams.begun(url, case)[0] == case["first"]
    assert recording_streams.continued(url, case) == case["rest"]


def test_losing_a_node_mid_epoch_changes_nothing(cluster, on_ray, plain):
    wait_until(lambda: workers(on_ray) == 2, 120)
    before = len(on_ray.output)
    kill = {3: lambda: cluster.kill_node(cluster.nodes.pop())}
    got = epoch(on_ray.url, "slow", kill, rank=0, world_size=2, prefetch=1)
    assert_same_epoch(got, epoch(plain, "slow", rank=0, world_size=2))
    wait_until(lambda: "Replacing a worker (Ray actor" in on_ray.output[before:])


def test_a_new_actor_with_other_data_gets_no_work(cluster, on_ray):
    if len(cluster.nodes) == 2:  # Unless one is lost already, no new actor would be needed.
        wait_until(lambda: workers(on_ray) == 2, 120)
        cluster.kill_node(cluster.nodes.pop())
    (on_ray.cwd / "size").write_text("11")
    cluster.nodes.append(cluster.add_node(cpus=1))
    wait_until(lambda: re.search(r"Ray actor .* has other data for 'data'", on_ray.output), 120)
    assert workers(on_ray) == 1
    (on_ray.cwd / "size").write_text("10")
    wait_until(lambda: workers(on_ray) == 2, 120)


def test_a_hung_actor_is_replaced_and_shows_its_stack(on_ray):
    before = len(on_ray.output)
    with RemoteLoader(on_ray.url, "stuck", shuffle=False) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(
            lambda: re.search(r'(?s)batch_timeout=10.*shipped.py", line \d+ in __getitem__', on_ray.output[before:]), 60
        )
        batches.close()


def test_local_starts_an_instance_that_grows_shrinks_and_ends(plain):
    with server("--ray", "local", "--workers", 2, "--idle-timeout", 1, names=["slow"]) as local:
        assert workers(local) == 1
        with RemoteLoader(local.url, "slow") as loader:
            wait_until(lambda: any(workers(local) == 2 for _ in loader), 120)
        wait_until(lambda: workers(local) == 1)
        assert_same_epoch(epoch(local.url, "slow", rank=0, world_size=20), epoch(plain, "slow", rank=0, world_size=20))
        family = local.family()
        pids = {process.pid for process in family}
        listening = [one for one in psutil.net_connections() if one.pid in pids and one.status == psutil.CONN_LISTEN]
        assert len(listening) > 2
        assert {one.laddr.ip.removeprefix("::ffff:") for one in listening} <= {"127.0.0.1", "::1"}
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:{}", "Is its head running"), ("cluster", "HOST:PORT")])
def test_a_bad_address_gets_one_message(address, message):
    command = batchwire_command("serve", f"{APP}:tokens", "--port", 0, "--ray", address.format(free_port()))
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
