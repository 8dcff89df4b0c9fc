"""Delivery to a device. The tests marked `cuda` need a GPU; others run the same code on the CPU with mock streams."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from batchwire.delivery import devices, pinned
from batchwire.wire.codec.decode import build_batch
from batchwire.wire.codec.palettes import Palettes
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import LARGE_BYTES
from tests.support import ROOT, assert_same
from tests.support.apps.numbered import STEPS, numbered
from tests.support.apps.pixels import normalised
from tests.support.codec import DTYPES, frame_bytes, random_bits, reader_of


def images(side):
    return random_bits(torch.float32, (2, side, side, 3)).movedim(-1, 1)


def assorted():
    return {
        "small": [random_bits(dtype, shape) for dtype in DTYPES for shape in [(), (3,), (4, 0), (5, 7)]],
        "large": [random_bits(dtype, (LARGE_BYTES + 1,)) for dtype in (torch.uint8, torch.bfloat16, torch.int64)],
        "narrowed": torch.arange(2 * LARGE_BYTES) % 1000,
        "mask": (torch.arange(100) < torch.arange(8)[:, None]).long(),
        "compact": [
            *[torch.arange(200) + low for low in (0, -100, 60_000, -1000, -(2**31))],
            (torch.arange(100) >= torch.arange(8)[:, None]),
            *[normalised(3, 64, 64).to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)],
            torch.nn.functional.pad(normalised(4, 3, 150, 150), (0, 9)),
        ],
        "packed": pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False),
        "channels last": [images(4), images(128)],
        "arrays": [np.arange(3), np.arange(LARGE_BYTES, dtype=np.float32)],
    }


def tensors_of(batch):
    packed = batch["packed"]
    compact = [*batch["compact"], batch["narrowed"], batch["mask"]]
    return [*batch["small"], *batch["large"], *compact, packed.data, packed.sorted_indices]


def received(batch, delivery):
    data = frame_bytes(batch, ENCODINGS, palettes=Palettes())
    return parse_batch(reader_of(data, allocate=delivery.allocate).read())


def delivered(batch, delivery):
    delivery.keep_pace()
    return build_batch(message := received(batch, delivery), delivery.claim(delivery.stage(message)))


@pytest.fixture
def cuda(monkeypatch):
    """Mocks in the place of CUDA. They show the order of the calls and where bytes lie, and no more."""
    cuda = SimpleNamespace(log=[], side=mock.Mock(), training=mock.Mock(), recorded={}, blocks=[], events=[])
    cuda.side.record_event.side_effect = lambda: cuda.log.append("event") or "the event"
    cuda.training.wait_event.side_effect = lambda event: cuda.log.append(f"wait for {event}")
    cuda.training.record_event.side_effect = lambda: cuda.events.append(mock.Mock()) or cuda.events[-1]

    @contextmanager
    def within(name):
        cuda.log.append(name)
        yield
        cuda.log.append(f"end of {name}")

    def pin(size):
        cuda.blocks.append(torch.empty(size, dtype=torch.uint8))
        return cuda.blocks[-1]

    def is_pinned(array):
        address = torch.as_tensor(array).data_ptr()
        return any(0 <= address - block.data_ptr() < len(block) for block in cuda.blocks)

    cuda.is_pinned = is_pinned
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: cuda.side)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: within({cuda.side: "side stream"}[stream]))
    monkeypatch.setattr(torch.cuda, "device", lambda device: within("device"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda.training)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: cuda.recorded.update({id(self): stream}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    for module in devices, pinned:
        monkeypatch.setattr(module, "pinned", pin)
    return cuda


@pytest.mark.parametrize("pin", [False, True])
def test_the_cuda_path_on_the_cpu_with_mock_streams(monkeypatch, cuda, pin):
    delivery, copied = devices.CudaDelivery(torch.device("cpu"), pin), []
    monkeypatch.setattr(delivery, "_copy", lambda tensor: copied.append(tensor.nbytes) or tensor.clone())
    compact = {name: assorted()[name] for name in ("compact", "narrowed", "mask")}
    assert_same(delivered(compact, delivery), compact)
    assert sum(copied) < sum(one.nbytes for one in [*compact["compact"], compact["narrowed"]]) / 3
    delivered(assorted(), delivery)
    cuda.log.clear()
    batch = delivered(assorted(), delivery)
    assert_same(batch, assorted())
    assert cuda.log == ["device", "side stream", "event", "end of side stream", "end of device", "wait for the event"]
    assert all(cuda.recorded[id(one)] is cuda.training for one in tensors_of(batch))
    assert all(one.untyped_storage().nbytes() == one.nbytes for one in [*batch["small"], *batch["compact"]])
    assert [one.stride() for one in batch["channels last"]] == [images(4).stride(), images(128).stride()]
    assert bool(cuda.blocks) == pin


@pytest.mark.parametrize("kind", [devices.PinnedDelivery, devices.CudaDelivery])
def test_only_tensors_lie_in_pinned_memory_and_the_reader_pins_none(cuda, kind):
    delivery = kind(torch.device("cpu"), True)
    for step in range(4):
        size = LARGE_BYTES + 100 + step
        batch = [np.arange(size, dtype=np.float32), normalised(4, 3, 150, 150).numpy(), torch.rand(size)]
        calls = len(cuda.blocks), len(cuda.log)
        message = received(batch, delivery)
        assert calls == (len(cuda.blocks), len(cuda.log))
        with torch.inference_mode(step == 0):
            got = build_batch(message, delivery.claim(delivery.stage(message)))
        assert_same(got, batch)
        assert list(map(cuda.is_pinned, got)) == [False, False, step > 0]
        assert (got[2].is_inference(), message.payloads) == (step == 0, [])
    assert len(cuda.blocks) == 4


@pytest.mark.parametrize(("size", "ahead"), [(2**28, 2), (2**24, 8), (1, 256)])
def test_the_loop_waits_for_the_gpu_once_it_is_far_enough_ahead(cuda, size, ahead):
    delivery = devices.CudaDelivery(torch.device("cpu"), False)
    for _ in range(ahead + 5):
        delivery.claim(([torch.empty(size, dtype=torch.uint8, device="meta")], None))
        delivery.keep_pace()
    assert [event.synchronize.called for event in cuda.events] == [True] * 5 + [False] * ahead


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [None, False])
def test_every_tensor_reaches_the_gpu_exactly(pin_memory):
    batch = delivered(assorted(), devices.choose_delivery(torch.device("cuda"), pin_memory))
    assert_same(batch, assorted())
    assert all(one.is_cuda for one in tensors_of(batch))
    assert batch["packed"].batch_sizes.is_cpu


@pytest.mark.cuda
def test_expansion_on_the_gpu_needs_little_memory_in_passing():
    images, delivery = normalised(128, 3, 224, 224), devices.choose_delivery(torch.device("cuda"), None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_same(delivered(images, delivery), images)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * images.nbytes + 40 * 2**20


@pytest.mark.cuda
def test_pin_memory_on_the_cpu_gives_pinned_tensors():
    batch = delivered(assorted(), devices.choose_delivery(torch.device("cpu"), True))
    assert_same(batch, assorted())
    assert all(one.is_cpu and one.is_pinned() for one in tensors_of(batch) if one.numel())


@pytest.mark.cuda
def test_a_slow_copy_is_waited_for_and_its_pinned_source_is_not_reused():
    delivery, sums = devices.choose_delivery(torch.device("cuda"), None), []
    for step in range(STEPS):
        with torch.cuda.stream(delivery._stream):
            torch.cuda._sleep(50_000_000)
        sums.append(torch.stack([one.sum(dtype=torch.float64) for one in delivered(numbered([step]), delivery)]))
    assert [one.tolist() for one in sums] == [[step * 2**19, step * 200, step * 3] for step in range(STEPS)]


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_slow_copy_from_part_of_a_numpy_field_is_not_overtaken_by_the_next_batch(device):
    delivery, sums = devices.choose_delivery(torch.device(device), True), []
    for step in range(STEPS):
        array, _ = delivered([np.full(2**19, step, np.float32), torch.zeros(2**19)], delivery)
        assert not torch.from_numpy(array).is_pinned()
        torch.cuda._sleep(50_000_000)
        sums.append(torch.from_numpy(array[2**18 :]).to("cuda", non_blocking=True).sum(dtype=torch.float64))
        del array
    assert [one.item() for one in sums] == [step * 2**18 for step in range(STEPS)]


@pytest.mark.cuda
def test_delivery_to_another_gpu_makes_no_context_on_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    program = """
from tests.unit.client.test_devices import *
delivery = devices.choose_delivery(torch.device("cuda:1"), None)
for _ in range(3):
    delivered(assorted(), delivery)
assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
def test_the_reader_goes_on_during_the_capture_of_a_graph():
    delivery, graph = devices.choose_delivery(torch.device("cuda"), None), torch.cuda.CUDAGraph()
    first = delivered(numbered([1]), delivery)[0]
    with ThreadPoolExecutor(1) as reader, torch.cuda.graph(graph):
        doubled = first * 2
        messages = [reader.submit(received, numbered([step]), delivery).result() for step in range(8)]
    graph.replay()
    assert doubled.unique().tolist() == [2]
    for step, message in enumerate(messages):
        assert_same(build_batch(message, delivery.claim(delivery.stage(message))), numbered([step]))


@pytest.mark.cuda
def test_a_loop_that_never_synchronises_holds_a_bounded_amount_of_device_memory():
    delivery, batch = devices.choose_delivery(torch.device("cuda"), None), torch.rand(2**23)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(40):
        delivered(batch, delivery).add_(1)
        torch.cuda._sleep(1_000_000_000)
    assert torch.cuda.memory_reserved() - before <= 10 * batch.nbytes
