"""What only shows with real sockets, workers and buffers in between."""

import gc
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import torch
from torch.utils.data import SubsetRandomSampler

from batchwire import DataError, LimitError, RemoteLoader
from tests.support import Server, assert_same, http
from tests.support.apps import wire as served

NAMES = ["nested", "every_dtype", "images", "megabytes", "editable", "unsendable", "table", "typed", "tagged", "uneven"]


@pytest.fixture(scope="module")
def server():
    with Server(
        *[f"tests.support.apps.wire:{name}" for name in NAMES], "--workers", 2, "--max-batch-mb", 160
    ) as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


def test_nested_containers(url):
    assert_same(list(RemoteLoader(url, "nested")), list(served.nested))


def test_every_tensor_moves_to_the_device_except_batch_sizes(url):
    batch = RemoteLoader(url, "nested", device="meta").peek()
    first, (second, inner) = batch["tuple"]
    packed = batch["packed"]
    moved = [first, second, inner["deep"], batch["pair"].left, *batch["targets"].boxes]
    assert all(one.is_meta for one in [*moved, packed.data, packed.sorted_indices, packed.unsorted_indices])
    assert_same(packed.batch_sizes, torch.tensor([3, 2, 1]))
    assert_same(batch["pair"].right, np.arange(3))


def test_a_registered_class_arrives_as_itself_and_reaches_the_device(url):
    batches = list(RemoteLoader(url, "typed"))
    assert_same(batches, [served.typed_batch([index]) for index in range(3)])
    moved = RemoteLoader(url, "typed", device="meta").peek()
    assert moved.images.is_meta
    for batch in *batches, moved:
        assert type(batch) is served.Padded
        assert batch.images.is_contiguous(memory_format=torch.channels_last)


def test_lost_attributes_warn_on_both_sides(server):
    with pytest.warns(UserWarning, match=r"without its attributes \(unit\).*register\(Tagged\)") as caught:
        assert_same(list(RemoteLoader(server.url, "tagged")), [torch.tensor([index]) for index in range(3)])
    assert len(caught) == 1
    assert "register(Tagged)" in server.output


def test_every_dtype_is_exact_and_aligned(url):
    for index, batch in enumerate(RemoteLoader(url, "every_dtype")):
        assert_same(batch, served.every_dtype_batch([index]))
        assert all(one.data_ptr() % one.itemsize == 0 for _, one in batch if one.numel())
    assert index == 1


def test_an_arbitrary_object_fails_with_its_path_after_the_batches_before_it(url):
    got = []
    with pytest.raises(DataError, match=r"step 2 .*samples \[2\].*batch\['meta'\]\[0\] is a builtins\.object"):
        got.extend(RemoteLoader(url, "unsendable"))
    assert got == [{"meta": [0]}] * 2


def test_a_150_mb_batch_arrives_whole_and_a_larger_one_names_the_limit(url):
    with RemoteLoader(url, "megabytes", sampler=SubsetRandomSampler([150])) as loader:
        assert torch.equal(next(iter(loader)), served.counted([150]))
    with pytest.raises(LimitError, match=r"170,000,000 bytes.*167,772,160.*max_batch_mb"):
        RemoteLoader(url, "megabytes").peek(170)


def test_editing_a_batch_in_place_changes_no_other(url):
    kept = []
    for step, batch in enumerate(RemoteLoader(url, "editable", prefetch=2)):
        assert_same(batch, served.large_and_small([step]))
        for tensor in batch:
            tensor.add_(step)
        kept.append(batch)
    gc.collect()
    assert_same(kept, [tuple(one + step for one in served.large_and_small([step])) for step in range(40)])


def test_a_view_keeps_its_values_once_its_batch_is_dropped(url):
    corners = [(image[:3], image.numpy()[-3:]) for image, _, _ in RemoteLoader(url, "editable", prefetch=2)]
    assert [(head.tolist(), tail.tolist()) for head, tail in corners] == [([step] * 3,) * 2 for step in range(40)]


def test_keeping_only_the_labels_of_10_mb_batches_keeps_no_image(url):
    # In a process of its own, where no earlier test has left freed memory for it to grow into.
    program = """
import sys, psutil
from batchwire import RemoteLoader
loader, process = RemoteLoader(sys.argv[1], "images", prefetch=2), psutil.Process()
loader.peek()
before, kept = process.memory_info().rss, []
for _, labels in loader:
    kept.append(labels)
assert [int(labels) for labels in kept] == list(range(60))
print(process.memory_info().rss - before)
"""
    done = subprocess.run([sys.executable, "-c", program, url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The images are 600 MB. A few of them are in flight, or held by the allocator for reuse.
    assert int(done.stdout) < 150e6


def test_small_batches_come_in_bundles_and_without_their_padding(url):
    sent, own = {}, served.uneven
    for encodings in ([], ["bundles", "ragged"]):
        with http(url, headers={"Accept": "application/msgpack"}) as client:
            body = {"dataset": "uneven", "batch_size": 8, "encodings": ["mask", "narrow", *encodings]}
            sent[bool(encodings)] = client.post("/v1/sessions", json=body).content
    assert (b"bundle" in sent[False], b"bundle" in sent[True]) == (False, True)
    assert len(sent[True]) < len(sent[False]) / 2
    with RemoteLoader(url, "uneven", batch_size=8) as loader:
        for batch in loader:
            assert_same(batch, own.collate_fn([own.dataset[index] for index in loader.last.indices]))
        assert loader.stats().samples == len(own.dataset)


def test_a_stock_unpacker_reads_a_whole_epoch(url):
    unpacker, rows, kinds = msgpack.Unpacker(), [], []
    with http(url) as client:
        session = client.post("/v1/sessions", json={"dataset": "table"}).json()["id"]
        unpacker.feed(client.get(f"/v1/sessions/{session}/epochs/0").content)
    for frame in unpacker:
        kinds.append(frame["type"])
        for _, dtype, shape, encoding in frame.get("arrays", []):
            assert encoding == "raw"
            rows.append(np.frombuffer(next(unpacker), dtype).reshape(shape))
    assert [kind for kind in kinds if kind != "heartbeat"] == ["start", "batch", "batch", "batch", "end"]
    assert_same(np.concatenate(rows), np.arange(1000).reshape(5, 200))
